"""A stand-in for the `cupy` module, over a `Gpu`."""

import ctypes
import threading
import time
from collections import defaultdict
from types import ModuleType, SimpleNamespace

from tensorrelay_workers.backends.cuda.device import Device
from tests.support.cuda import arrays
from tests.support.cuda.api import (
    CAPTURE_WRONG_THREAD,
    ILLEGAL_STATE,
    CUDARuntimeError,
    Driver,
    Nvrtc,
    Runtime,
    ThreadState,
)
from tests.support.cuda.cublas import Cublas
from tests.support.cuda.cusparse import Cusparse
from tests.support.cuda.gpu import ALIGNMENT, CAPTURE_INVALIDATED, OUT_OF_MEMORY, RELAXED, Capture, Gpu
from tests.support.cuda.libcuda import LibCuda

_real_library = Device.library.func
Device.library = property(lambda device: getattr(device.cupy, "_library", None) or _real_library(device))


def make_cupy(gpu: Gpu) -> ModuleType:
    cupy = ModuleType("cupy")
    cupy.__version__ = "14.2.0"
    cupy.cuda = cuda = ModuleType("cupy.cuda")
    thread = ThreadState()
    cuda.runtime, cuda.driver, cuda.nvrtc = Runtime(gpu, thread), Driver(gpu, thread), Nvrtc()
    _define_streams(cuda, gpu, thread)
    _define_memory(cupy, gpu)
    cuda.cublas = Cublas(gpu, cuda.get_current_stream)
    cuda.cusparse = Cusparse(gpu, cuda.get_current_stream)
    arrays.define(cupy, gpu)
    gpu.library = cupy._library = LibCuda(gpu, cuda.driver)
    return cupy


def _define_streams(cuda, gpu, thread):
    check = cuda.runtime._check

    def outside_capture(stream):
        """The handle, for the calls that the double does not capture: those on events and graphs."""
        handle = (stream or get_current_stream()).ptr
        check(gpu.refusal(handle, capturable=False))
        return handle

    class Device:
        compute_capability = "90"

        def __init__(self, device=None):
            self.id = device or 0

    class Event:
        def __init__(self, block=False, disable_timing=False, interprocess=False):
            check()
            self._sleeps = block
            self._point = gpu.queues[0], 0
            self._timed, self.passed = not disable_timing, None

        def record(self, stream=None):
            handle = outside_capture(stream)
            if self._timed:
                gpu.submit(handle, lambda: setattr(self, "passed", time.monotonic()))
            self._point = gpu.point(handle)

        def synchronize(self):
            check(gpu.refusal_of_unsafe_call())
            gpu.spinning_waits += not self._sleeps
            gpu.reach(self._point)
            check()

    def get_elapsed_time(start_event, end_event):
        """CUDA refuses an event that is not timed, or has not been passed."""
        check(ILLEGAL_STATE * (start_event.passed is None or end_event.passed is None))
        return 1e3 * (end_event.passed - start_event.passed)

    cuda.get_elapsed_time = get_elapsed_time

    class Graph:
        def __init__(self, nodes):
            self._nodes = nodes

        def launch(self, stream=None):
            handle = outside_capture(stream)
            with gpu.lock:
                gpu.graph_launches += 1
                for work, name in self._nodes:
                    gpu.submit(handle, work, name)

        def upload(self, stream=None):
            outside_capture(stream)

    class Stream:
        """Stricter than CUDA's: a blocking stream is not ordered against the default one."""

        def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
            if not null:
                cuda.runtime._use()
            self.ptr = 0 if null else gpu.new_stream(not non_blocking)

        def __enter__(self):
            cuda.runtime._use()
            thread.streams.append(self)
            return self

        def __exit__(self, *args):
            thread.streams.pop()

        def wait_event(self, event):
            outside_capture(self)
            point = event._point
            gpu.submit(self.ptr, lambda: gpu.reach(point))

        def synchronize(self):
            outside_capture(self)
            check(gpu.refusal_of_unsafe_call())
            gpu.spinning_waits += 1
            gpu.reach(gpu.point(self.ptr))
            check()

        def begin_capture(self, mode=None):
            if self.ptr == 0:
                raise RuntimeError("the default stream cannot be captured")
            with gpu.lock:
                check(ILLEGAL_STATE if self.is_capturing() else 0)
                queue = gpu.queues[self.ptr]
                queue.capture = Capture(RELAXED if mode is None else mode)
                gpu.captures.append(queue)

        def end_capture(self):
            with gpu.lock:
                queue = gpu.queues[self.ptr]
                capture, queue.capture = queue.capture, None
                if capture is None:
                    raise CUDARuntimeError(ILLEGAL_STATE)
                gpu.captures.remove(queue)
            if capture.mode != RELAXED and capture.thread != threading.get_ident():
                raise CUDARuntimeError(CAPTURE_WRONG_THREAD)
            check(0 if capture.valid else CAPTURE_INVALIDATED)
            return Graph(capture.nodes)

        def is_capturing(self):
            return gpu.queues[self.ptr].capture is not None

    def get_current_stream(device_id=-1):
        return thread.streams[-1] if thread.streams else Stream.null

    Stream.null = Stream(null=True)
    cuda.Graph = Graph
    cuda.Device, cuda.Event, cuda.Stream, cuda.get_current_stream = Device, Event, Stream, get_current_stream


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"out of memory allocating {size:,} bytes with {total:,} allocated")


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem = mem
        self.ptr = mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def _define_memory(cupy, gpu):
    cuda = cupy.cuda

    class Memory:
        def __init__(self, size):
            cuda.runtime._check(gpu.refusal_of_unsafe_call())
            self.ptr, self.size = gpu.allocate(size), size
            if self.ptr is None:
                raise CUDARuntimeError(OUT_OF_MEMORY)

    class PinnedMemory:
        def __init__(self, size, flags=0):
            cuda.runtime._check(gpu.refusal_of_unsafe_call())
            gpu.synchronise()
            self.ptr, self.size = gpu.pinned.map(size), size

    class PinnedMemoryPointer:
        # Only a C type can offer the buffer protocol before Python 3.12.
        def __new__(cls, mem, offset):
            pointer = (ctypes.c_char * (mem.size - offset)).from_address(mem.ptr + offset)
            pointer.mem, pointer.ptr = mem, mem.ptr + offset
            return pointer

    class PooledMemory:
        def __init__(self, ptr, size, spares):
            self.ptr, self.size, self._spares = ptr, size, spares

        def __del__(self):
            self._spares.append(self.ptr)

    class MemoryPool:
        """As CuPy's does, it gives a freed block at once to the next request on the same stream."""

        def __init__(self, allocator=None):
            self._spares = defaultdict(list)
            self._total = 0

        def malloc(self, size):
            cuda.runtime._use()
            size = -(-size // ALIGNMENT) * ALIGNMENT
            with gpu.lock:
                spares = self._spares[cuda.get_current_stream().ptr, size]
                address = spares.pop() if spares else self._grow(size)
            return MemoryPointer(PooledMemory(address, size, spares), 0)

        def _grow(self, size):
            cuda.runtime._check(gpu.refusal_of_unsafe_call())
            if (address := gpu.allocate(size)) is None:
                self.free_all_blocks()
                if (address := gpu.allocate(size)) is None:
                    raise OutOfMemoryError(size, self._total)
            self._total += size
            return address

        def free_all_blocks(self, stream=None):
            with gpu.lock:
                for (_, size), spares in self._spares.items():
                    while spares:
                        if refusal := gpu.refusal_of_unsafe_call():
                            raise CUDARuntimeError(refusal)
                        gpu.free(spares.pop())
                        self._total -= size

        def free_bytes(self):
            cuda.runtime._use()
            with gpu.lock:
                return sum(size * len(spares) for (_, size), spares in self._spares.items())

        def used_bytes(self):
            return self._total - self.free_bytes()

        def total_bytes(self):
            return self._total

        def get_limit(self):
            return 0

    pool = MemoryPool()

    def get_default_memory_pool():
        return pool

    cupy.get_default_memory_pool = get_default_memory_pool
    cuda.memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
    cuda.Memory, cuda.MemoryPointer, cuda.MemoryPool = Memory, MemoryPointer, MemoryPool
    cuda.PinnedMemory, cuda.PinnedMemoryPointer = PinnedMemory, PinnedMemoryPointer
