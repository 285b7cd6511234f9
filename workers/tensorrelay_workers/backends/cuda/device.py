"""The GPU as the rest of the back end uses it: one compute stream, its kernels and its events."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tensorrelay_workers.backends.base import DeviceLostError
from tensorrelay_workers.backends.cuda import libraries
from tensorrelay_workers.backends.cuda.libraries import Library, LibraryError
from tensorrelay_workers.backends.cuda.toolkit import Toolkit
from tensorrelay_workers.backends.trace import Call, open_trace

MAX_BLOCKS = (1 << 31) - 1
"""The longest grid. Every kernel loops over whatever lies beyond it."""

_SUCCESS = 0
_NOT_READY = 600


class Device:
    """Stream order is all that guards a tensor's memory: only `stream` touches it, and transfers to peers,
    whose op ends after them."""

    def __init__(self, toolkit: Toolkit) -> None:
        self.cupy = toolkit.cupy
        self.arch = toolkit.arch
        self.ordinal = toolkit.ordinal
        self.runtime = self.cupy.cuda.runtime
        self._driver = self.cupy.cuda.driver
        self.errors = (self.runtime.CUDARuntimeError, self._driver.CUDADriverError, LibraryError)
        self._shared: dict[int, int] = {}
        self._beside: dict[int, Any] = {}
        self.activate()
        self.multiprocessors: int = self.runtime.deviceGetAttribute(
            self.runtime.cudaDevAttrMultiProcessorCount, self.ordinal
        )
        # A blocking stream is ordered against CUDA's default stream, so fences also cover libraries that
        # a user's function leaves on that one.
        self.stream = self.cupy.cuda.Stream(non_blocking=False)
        self.capturing = self.cupy.cuda.Stream(non_blocking=True)
        """For relaxed captures. As it does not block, other threads may meanwhile query the compute stream,
        wait for events, load modules and free memory."""

    def activate(self) -> None:
        """Binds the context to this thread: the driver needs that, and ops come from any thread."""
        self.runtime.setDevice(self.ordinal)

    def load(self, cubin: bytes, entry: str) -> int:
        """The module stays for the life of the process, so no launch can outlive its code."""
        self.activate()
        function: int = self._driver.moduleGetFunction(self._driver.moduleLoadData(cubin), entry)
        return function

    def launch(self, function: int, blocks: int, threads: int, arguments: bytes) -> None:
        """Starts a kernel whose one parameter is the struct packed in `arguments`."""
        self.start(function, linear_geometry(blocks, threads), (arguments,))

    def start(self, function: int, geometry: Sequence[int], values: Sequence[bytes]) -> None:
        """`geometry` is the grid, the block and the shared bytes."""
        if (trace := open_trace()) is not None:
            padded = b"".join(value + bytes(-len(value) % 8) for value in values)
            trace.calls.append(Call(function, padded, (tuple(geometry), [*map(len, values)])))
        else:
            self.activate()
            self.enqueue(self.stream.ptr, function, geometry, (ctypes.c_char_p * len(values))(*values))

    def enqueue(self, stream: int, function: int, geometry: Sequence[int], parameters: Any) -> None:
        """`parameters` is a ctypes run of pointers."""
        self._driver.launchKernel(function, *geometry, stream, ctypes.addressof(parameters), 0)

    def call(self, issue: Callable[[int, bytes], None], arguments: bytes) -> None:
        """Starts a library's work. `issue` takes a stream, and words that hold all of its addresses."""
        if (trace := open_trace()) is not None:
            trace.calls.append(Call(issue, arguments, None))
        else:
            self.activate()
            issue(self.stream.ptr, arguments)

    def repeat(self, stream: int, call: Call) -> None:
        """Starts what a trace holds."""
        if is_kernel(call):
            self.enqueue(stream, call.function, call.options[0], parameters_of(call))
        else:
            call.function(stream, call.arguments)

    def capture(self, work: Callable[[Any], None]) -> Any:
        """A graph of what `work` starts on the stream that it is given."""
        self.activate()
        self.capturing.begin_capture(self.runtime.streamCaptureModeRelaxed)
        try:
            work(self.capturing)
        except BaseException:
            # Ending a capture that has been invalidated raises, but does end it.
            with contextlib.suppress(*self.errors):
                self.capturing.end_capture()
            raise
        graph = self.capturing.end_capture()
        graph.upload(self.stream)
        return graph

    def stream_at(self, handle: int) -> Any:
        return self.stream if handle == self.stream.ptr else self.capturing

    def beside(self, stream: Any) -> Any:
        """The stream for transfers to peers that goes with the compute stream, or with the capturing one."""
        if stream.ptr not in self._beside:
            # A transfer's kernel holds up a peer for as long as it waits for room among the others.
            self._beside[stream.ptr] = self.cupy.cuda.Stream(non_blocking=True, priority=-1)
        return self._beside[stream.ptr]

    def join(self, stream: Any) -> None:
        stream.wait_event(self.mark(self.beside(stream)))

    def open(self, name: str) -> Library:
        self.activate()
        return Library(name, self._load(name))

    def _load(self, name: str) -> Any:
        return libraries.load(name)

    @cached_property
    def library(self) -> Any:
        """The driver's own, for the calls that CuPy lacks."""
        return libraries.load("cuda")

    def allow_shared(self, function: int, nbytes: int) -> None:
        """With its static shared memory a kernel may pass the 48 KiB that it gets without asking.

        The allowance only grows, as a graph may hold a launch that needs the earlier one.
        """
        if nbytes > self._shared.get(function, 0):
            self.activate()
            attribute = self._driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._driver.funcSetAttribute(function, attribute, nbytes)
            self._shared[function] = nbytes

    def mark(self, stream: Any, *, timed: bool = False) -> Any:
        """An event after the work now on `stream`. A thread that waits for it sleeps rather than spins."""
        event = self.cupy.cuda.Event(block=True, disable_timing=not timed)
        event.record(stream)
        return event

    def is_idle(self) -> bool:
        """Raises DeviceLostError after a sticky error, which every later query returns."""
        status = self.runtime.streamQuery(self.stream.ptr)
        if status not in (_SUCCESS, _NOT_READY):
            raise lost(self.runtime.CUDARuntimeError(status))
        return bool(status == _SUCCESS)


def linear_geometry(blocks: int, threads: int) -> tuple[int, ...]:
    """Of a one-dimensional launch with no shared bytes."""
    return min(blocks, MAX_BLOCKS), 1, 1, threads, 1, 1, 0


def is_kernel(call: Call) -> bool:
    """Otherwise it is a library's."""
    return call.options is not None


def parameters_of(call: Call) -> Any:
    """What `Device.enqueue` takes, from what a trace holds."""
    values, start = [], 0
    for nbytes in call.options[1]:
        values.append(call.arguments[start : start + nbytes])
        start += nbytes + -nbytes % 8
    return (ctypes.c_char_p * len(values))(*values)


def lost(error: Exception) -> DeviceLostError:
    return DeviceLostError(f"the GPU cannot be used again by this process: {error}")
