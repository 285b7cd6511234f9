"""The double's `cupy.cuda.runtime`, `driver` and `nvrtc`."""

import ctypes
import itertools
import math
import os
import threading

from tests.support.cuda import ipc, shim
from tests.support.cuda.gpu import (
    CAPTURE_IMPLICIT,
    CAPTURE_INVALIDATED,
    CAPTURE_UNJOINED,
    CAPTURE_UNSUPPORTED,
    GLOBAL,
    ILLEGAL_ADDRESS,
    RELAXED,
    THREAD_LOCAL,
    Capture,
    Gpu,
)

INVALID_VALUE = 1
INVALID_CONTEXT = 201
PEER_ACCESS_UNSUPPORTED = 217
ILLEGAL_STATE = 401
NOT_READY = 600
CAPTURE_WRONG_THREAD = 908

_NAMES = {
    INVALID_VALUE: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    100: "cudaErrorNoDevice",
    ILLEGAL_ADDRESS: "cudaErrorIllegalAddress",
    715: "cudaErrorIllegalInstruction",
    716: "cudaErrorMisalignedAddress",
    ILLEGAL_STATE: "cudaErrorIllegalState",
    CAPTURE_UNSUPPORTED: "cudaErrorStreamCaptureUnsupported",
    CAPTURE_INVALIDATED: "cudaErrorStreamCaptureInvalidated",
    CAPTURE_IMPLICIT: "cudaErrorStreamCaptureImplicit",
    CAPTURE_WRONG_THREAD: "cudaErrorStreamCaptureWrongThread",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_NAMES.get(status, f"CUDA error {status}"))
        self.status = status


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        super().__init__(_NAMES.get(status, f"CUDA error {status}"))
        self.status = status


class NVRTCError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"NVRTC error {status}")
        self.status = status


class ThreadState(threading.local):
    def __init__(self):
        self.has_context = False
        self.device = 0
        self.streams = []


class Runtime:
    CUDARuntimeError = CUDARuntimeError
    cudaDevAttrMultiProcessorCount = 16
    cudaDevAttrMemoryPoolsSupported = 115
    cudaMemPoolAttrReleaseThreshold = 4
    cudaMemPoolAttrReservedMemCurrent = 5
    cudaMemPoolAttrUsedMemCurrent = 7
    memcpyHostToDevice = 1
    memcpyDeviceToHost = 2
    memcpyDeviceToDevice = 3
    streamCaptureModeGlobal = GLOBAL
    streamCaptureModeThreadLocal = THREAD_LOCAL
    streamCaptureModeRelaxed = RELAXED

    def __init__(self, gpu: Gpu, thread: ThreadState, pool):
        self._gpu = gpu
        self._thread = thread
        self._pool = pool
        self._graphs = {}
        self._handles = itertools.count(1 << 41)

    def _use(self):
        self._gpu.cards_used.add(self._gpu.cards()[self._thread.device])

    def _check(self, refusal=0):
        self._use()
        if status := self._gpu.error or refusal:
            raise CUDARuntimeError(status)

    def driverGetVersion(self):
        return 12090

    def getDeviceCount(self):
        return len(self._gpu.cards())

    def setDevice(self, device):
        self._thread.has_context, self._thread.device = True, device
        self._use()

    def deviceGetAttribute(self, attrib, device):
        return {
            self.cudaDevAttrMultiProcessorCount: 4,
            self.cudaDevAttrMemoryPoolsSupported: self._gpu.has_pools,
        }[attrib]

    def getDeviceProperties(self, device):
        """CuPy gives the bytes behind the 16 of the id too, up to the first zero."""
        self._use()
        return {"uuid": self._gpu.uuid().ljust(16, b"-") + b"%d" % os.getpid()}

    def ipcGetMemHandle(self, devPtr):
        handle = ipc.export(self._gpu, devPtr)
        self._check(INVALID_VALUE * (handle is None))
        return handle

    def ipcOpenMemHandle(self, handle, flags=1):
        if ipc.is_on_another_card(self._gpu, handle):
            self._check(PEER_ACCESS_UNSUPPORTED * (not (self._gpu.has_peer_access and flags & 1)))
        address = ipc.open_handle(self._gpu, handle)
        self._check(INVALID_CONTEXT * (address is None))
        return address

    def ipcCloseMemHandle(self, devPtr):
        with self._gpu.lock:
            os.close(self._gpu.imported.pop(devPtr))
            self._gpu.device.unmap(devPtr)

    def deviceGetMemPool(self, device):
        assert self._gpu.has_pools
        return id(self._pool)

    def memPoolSetAttribute(self, pool, attr, value):
        assert (pool, attr) == (id(self._pool), self.cudaMemPoolAttrReleaseThreshold)
        self._pool.threshold = value

    def memPoolGetAttribute(self, pool, attr):
        assert pool == id(self._pool)
        names = {
            self.cudaMemPoolAttrReservedMemCurrent: "reserved",
            self.cudaMemPoolAttrUsedMemCurrent: "used",
        }
        return getattr(self._pool, names[attr])

    def memPoolTrimTo(self, pool, size):
        assert pool == id(self._pool)
        self._pool.trim(size)

    def streamBeginCapture(self, stream, mode=RELAXED):
        gpu = self._gpu
        with gpu.lock:
            queue = gpu.queues[stream]
            self._check(ILLEGAL_STATE if queue.capture is not None else 0)
            queue.capture = Capture(mode)
            gpu.captures.append(queue)

    def streamEndCapture(self, stream):
        gpu = self._gpu
        with gpu.lock:
            queue = gpu.queues[stream]
            capture, queue.capture = queue.capture, None
            if capture is None:
                raise CUDARuntimeError(ILLEGAL_STATE)
            gpu.captures.remove(queue)
            for fork in capture.forks:
                fork.capture = None
        self._check(CAPTURE_UNJOINED * bool(capture.forks))
        if capture.mode != RELAXED and capture.thread != threading.get_ident():
            raise CUDARuntimeError(CAPTURE_WRONG_THREAD)
        self._check(0 if capture.valid else CAPTURE_INVALIDATED)
        self._graphs[graph := next(self._handles)] = capture.nodes
        return graph

    def graphDestroy(self, graph):
        del self._graphs[graph]

    def memGetInfo(self):
        self._check()
        return self._gpu.room(), self._gpu.capacity

    def streamQuery(self, stream):
        self._use()
        status = self._gpu.error or self._gpu.refusal(stream, capturable=False)
        return (
            status
            or self._gpu.refusal_of_unsafe_call()
            or (NOT_READY if self._gpu.queues[stream].pending else 0)
        )

    def deviceSynchronize(self):
        self._check(self._gpu.refusal_of_device_wait())
        self._gpu.synchronise()
        self._check()

    def memcpyAsync(self, dst, src, size, kind, stream):
        self._check(self._gpu.refusal(stream, capturable=True))
        device, pinned = self._gpu.device, self._gpu.pinned
        # CUDA takes pageable memory too, but then the copy is neither asynchronous nor overlapped.
        origin, target = {1: (pinned, device), 2: (device, pinned), 3: (device, device)}[kind]
        if not origin.holds(src, size) or not target.holds(dst, size):
            raise CUDARuntimeError(INVALID_VALUE)

        def copy():
            if self._gpu.imported and kind == 3 and not all(self._gpu.is_live(at, size) for at in (dst, src)):
                return ILLEGAL_ADDRESS
            ctypes.memmove(dst, src, size)
            return None

        self._gpu.submit(stream, copy)

    def memsetAsync(self, ptr, value, size, stream):
        self._check(self._gpu.refusal(stream, capturable=True))
        if not self._gpu.device.holds(ptr, size):
            raise CUDARuntimeError(INVALID_VALUE)

        def fill():
            ctypes.memset(ptr, value, size)

        self._gpu.submit(stream, fill)


class Driver:
    CUDADriverError = CUDADriverError
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

    def __init__(self, gpu: Gpu, thread: ThreadState):
        self._gpu = gpu
        self._thread = thread
        self._handles = itertools.count(1)
        self._objects = {}

    def _check(self):
        self._gpu.cards_used.add(self._gpu.cards()[self._thread.device])
        if self._gpu.error or not self._thread.has_context:
            raise CUDADriverError(self._gpu.error or INVALID_CONTEXT)

    def _handle(self, value):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def get_build_version(self):
        return 12090

    def moduleLoadData(self, image):
        self._check()
        with self._gpu.lock:
            return self._handle(shim.load(image))

    def moduleGetFunction(self, module, funcname):
        self._check()
        return self._handle(shim.Kernel(self._objects[module], funcname))

    def launchKernel(
        self,
        f,
        grid_dim_x,
        grid_dim_y,
        grid_dim_z,
        block_dim_x,
        block_dim_y,
        block_dim_z,
        shared_mem_bytes,
        stream,
        kernel_params,
        extra,
    ):
        self._check()
        if refusal := self._gpu.refusal(stream, capturable=True):
            raise CUDADriverError(refusal)
        grid, block = (grid_dim_x, grid_dim_y, grid_dim_z), (block_dim_x, block_dim_y, block_dim_z)
        try:
            node = self._prepare(f, *grid, *block, shared_mem_bytes, kernel_params, extra)
        except CUDADriverError:
            # The strictest reading: a launch that fails takes its stream's capture with it.
            self._gpu.refusal(stream, capturable=False)
            raise
        self._gpu.submit(stream, *node)

    def _prepare(self, f, *rest):
        """The work of a launch, and its name."""
        self._check()
        kernel, grid, block, (shared_mem_bytes, kernel_params, extra) = (
            self._objects[f],
            rest[:3],
            rest[3:6],
            rest[6:],
        )
        if extra:
            raise NotImplementedError("the double takes arguments as kernel_params")
        limits = zip((*grid, *block), ((1 << 31) - 1, 65535, 65535, 1024, 1024, 64), strict=True)
        if (
            not all(0 < size <= limit for size, limit in limits)
            or math.prod(block) > 1024
            or sum(kernel.parameter_bytes) > 4096
            or shared_mem_bytes > kernel.max_dynamic_bytes
        ):
            raise CUDADriverError(INVALID_VALUE)
        # The driver would read past an argument that is too short. Here each address is that of a bytes
        # object's contents, so the object itself can say how long it is.
        pointers = (ctypes.c_void_p * len(kernel.parameter_bytes)).from_address(kernel_params)
        values = [ctypes.cast(at - (bytes.__basicsize__ - 1), ctypes.py_object).value for at in pointers]
        if list(map(len, values)) != kernel.parameter_bytes:
            raise CUDADriverError(INVALID_VALUE)
        arguments = b"".join(value + bytes(-len(value) % 8) for value in values)
        return lambda: kernel.run(grid, block, arguments, shared_mem_bytes), kernel.name

    def funcSetAttribute(self, f, attribute, value):
        self._check()
        if attribute != self.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES or not 0 <= value <= 227 << 10:
            raise CUDADriverError(INVALID_VALUE)
        self._objects[f].max_dynamic_bytes = value


class Nvrtc:
    NVRTCError = NVRTCError

    def __init__(self):
        self._handles = itertools.count(1)
        self._programs = {}

    def getVersion(self):
        # No NVRTC has this version, so no cache takes the shim's builds for cubins.
        return 12, 999

    def getSupportedArchs(self):
        return 70, 75, 80, 86, 89, 90

    def createProgram(self, src, name, headers, include_names):
        handle = next(self._handles)
        self._programs[handle] = {"text": src, "name": name.removesuffix(".cu"), "log": ""}
        return handle

    def compileProgram(self, prog, options):
        program = self._programs[prog]
        if not program["text"]:
            return
        try:
            program["binary"] = shim.build(program["text"], program["name"])
        except shim.BuildError as error:
            program["log"] = str(error)
            raise NVRTCError(6) from None

    def getCUBIN(self, prog):
        return self._programs[prog]["binary"]

    def getPTX(self, prog):
        return b""

    def getProgramLog(self, prog):
        return self._programs[prog]["log"]

    def destroyProgram(self, prog):
        del self._programs[prog]
