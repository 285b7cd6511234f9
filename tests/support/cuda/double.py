"""A stand-in for the `cupy` module, over a `Gpu`."""

import time
from types import ModuleType

from tensorrelay_workers.backends.cuda.device import Device
from tests.support.cuda import arrays, memory, native
from tests.support.cuda.api import ILLEGAL_STATE, Driver, Nvrtc, Runtime, ThreadState
from tests.support.cuda.cublas import Cublas, CublasLt
from tests.support.cuda.cusparse import Cusparse, CusparseInC
from tests.support.cuda.gpu import BLOCKED, CAPTURE_ISOLATION, RELAXED, Capture, Gpu
from tests.support.cuda.ipc import StreamMemory
from tests.support.cuda.libcuda import LibCuda
from tests.support.cuda.nccl import Nccl
from tests.support.cuda.pool import OrderedPool

_real_library = Device.library.func
Device.library = property(lambda device: getattr(device.cupy, "_library", None) or _real_library(device))
_real_load = Device._load


def _load(device, name):
    doubles = getattr(device.cupy, "_libraries", None)
    return native.exported(name, doubles[name]) if doubles else _real_load(device, name)


Device._load = _load


def make_cupy(gpu: Gpu) -> ModuleType:
    cupy = ModuleType("cupy")
    cupy.__version__, cupy.__path__ = "14.2.0", []
    cupy.cuda = cuda = ModuleType("cupy.cuda")
    thread, pool = ThreadState(), OrderedPool(gpu)
    cuda.runtime, cuda.driver, cuda.nvrtc = Runtime(gpu, thread, pool), Driver(gpu, thread), Nvrtc()
    _define_streams(cuda, gpu, thread)
    memory.define(cupy, gpu, pool)
    cuda.cublas = ModuleType("cupy.cuda.cublas")
    cuda.cusparse = Cusparse(gpu, cuda.get_current_stream)
    cupy._libraries = {
        "cublas": Cublas(gpu),
        "cublasLt": CublasLt(gpu),
        "cusparse": CusparseInC(cuda.cusparse),
        "cuda": StreamMemory(gpu),
        "nccl": Nccl(gpu),
    }
    arrays.define(cupy, gpu)
    gpu.library = cupy._library = LibCuda(gpu, cuda.driver, cuda.runtime._graphs)
    return cupy


def _define_streams(cuda, gpu, thread):
    check = cuda.runtime._check

    def outside_capture(stream):
        """The handle, for the calls that the double does not capture."""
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
            self._capturing = None

        @property
        def done(self):
            """CuPy takes any error for "not yet"."""
            assert self._capturing is None, "an event of a capture cannot be queried"
            return gpu.advance(self._point) and not gpu.error

        def record(self, stream=None):
            if (queue := gpu.queues[(stream or get_current_stream()).ptr]).capture and not self._timed:
                self._capturing = queue
                return
            handle = outside_capture(stream)
            if self._timed:
                gpu.submit(handle, lambda: setattr(self, "passed", time.monotonic()))
            self._point = gpu.point(handle)

        def synchronize(self):
            check(gpu.refusal_of_unsafe_call())
            gpu.spinning_waits += not self._sleeps
            gpu.reach(self._point)
            check()
            cuda.runtime._pool.trim(cuda.runtime._pool.threshold)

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
            own, other, point = gpu.queues[self.ptr], event._capturing, event._point
            if other is None:
                check(
                    CAPTURE_ISOLATION * (own.capture is not None) or gpu.refusal(self.ptr, capturable=False)
                )
                gpu.submit(self.ptr, lambda: None if gpu.advance(point) else BLOCKED)
            elif own.capture is None:
                own.capture = Capture(other.capture.mode)
                other.capture.forks.append(own)
            elif other in own.capture.forks:
                own.capture.forks.remove(other)
                own.capture.nodes += other.capture.nodes
                other.capture = None

        def synchronize(self):
            outside_capture(self)
            check(gpu.refusal_of_unsafe_call())
            gpu.spinning_waits += 1
            gpu.reach(gpu.point(self.ptr))
            check()

        def begin_capture(self, mode=None):
            if self.ptr == 0:
                raise RuntimeError("the default stream cannot be captured")
            cuda.runtime.streamBeginCapture(self.ptr, RELAXED if mode is None else mode)

        def end_capture(self):
            return Graph(cuda.runtime._graphs.pop(cuda.runtime.streamEndCapture(self.ptr)))

        def is_capturing(self):
            return gpu.queues[self.ptr].capture is not None

    def get_current_stream(device_id=-1):
        return thread.streams[-1] if thread.streams else Stream.null

    Stream.null = Stream(null=True)
    cuda.Graph = Graph
    cuda.Device, cuda.Event, cuda.Stream, cuda.get_current_stream = Device, Event, Stream, get_current_stream
