"""The back-end interface on one GPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tensorrelay_workers.backends import concat, custom, elementwise, library, totals
from tensorrelay_workers.backends.base import Backend, Block, HostMemory, Plan, Recorder
from tensorrelay_workers.backends.communicator import Communicator
from tensorrelay_workers.backends.cuda import indexing, matmul, peers, reduction, sparse, topk
from tensorrelay_workers.backends.cuda.compiler import Nvrtc
from tensorrelay_workers.backends.cuda.cupy_cache import CupyCache
from tensorrelay_workers.backends.cuda.custom import CudaC
from tensorrelay_workers.backends.cuda.device import Device, lost
from tensorrelay_workers.backends.cuda.kernels import THREADS
from tensorrelay_workers.backends.cuda.matmul.cublas import Cublas
from tensorrelay_workers.backends.cuda.matmul.cublaslt import CublasLt
from tensorrelay_workers.backends.cuda.matmul.library import Libraries
from tensorrelay_workers.backends.cuda.memory import Memory
from tensorrelay_workers.backends.cuda.pinned import Pinned
from tensorrelay_workers.backends.cuda.recorder import CudaRecorder
from tensorrelay_workers.backends.cuda.sparse_library import Cusparse
from tensorrelay_workers.backends.cuda.toolkit import Toolkit
from tensorrelay_workers.backends.cuda.transfers import Transfers
from tensorrelay_workers.backends.library.on_cupy import OnCupy
from tensorrelay_workers.backends.staging import with_staging
from tensorrelay_workers.cache.tiers import Tiers
from tensorrelay_workers.kernels import render
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import Signature


class CudaBackend(Backend):
    name = "cuda"
    asynchronous = True

    def __init__(self, toolkit: Toolkit, memory_limit: int | None) -> None:
        super().__init__(memory_limit)
        self.compiler = Nvrtc(toolkit.cupy, f"sm_{toolkit.arch}")
        self._device = device = Device(toolkit)
        # The number of multiprocessors decides how a reduction is shared out, and which kernel cuBLAS picks.
        self.numerics = f"{self.compiler.target} x{device.multiprocessors} {self.compiler.version}"
        self._memory = Memory(device, memory_limit)
        self._pinned = Pinned(device)
        self._transfers = Transfers(self._device, self.compiler)
        blas = Cublas(device)
        self._libraries = Libraries(blas, CublasLt(device, blas.workspace.ptr))
        self._cusparse = Cusparse(self, self._device)
        self._library = OnCupy(self, toolkit.cupy, lambda: device.mark(device.stream).synchronize())
        self._cupy_cache: CupyCache | None = None

    def use_cache(self, tiers: Tiers, load_now: Callable[[KernelSource], Any]) -> None:
        self._transfers.load = load_now
        self._cupy_cache = CupyCache(self._device.cupy, tiers, self.compiler.target)

    def _allocate(self, nbytes: int) -> Block | None:
        return self._memory.allocate(nbytes)

    def _release(self, block: Block) -> None:
        block.owner, self._memory.may_be_idle = None, True

    def _available(self) -> int:
        return self._memory.available()

    def host_memory(self) -> HostMemory:
        return self._pinned

    def is_shared(self, block: Block) -> bool:
        # Each array has a pointer of its own into the same allocation.
        return sys.getrefcount(block.owner.mem) > 2

    @property
    def may_hold_idle_memory(self) -> bool:
        return self._memory.may_be_idle or bool(self._pinned.idle)

    def give_back(self) -> Callable[[], None]:
        self._memory.may_be_idle, unpinned = False, self._pinned.take_idle()

        def work() -> None:
            with self._fatal():
                self._memory.give_back()
                unpinned.clear()

        return work

    def clear(self, block: Block) -> None:
        if block.nbytes:
            self._device.activate()
            self._device.runtime.memsetAsync(block.address, 0, block.nbytes, self._device.stream.ptr)

    def upload(self, block: Block, layout: Layout, host: NDArray[Any]) -> None:
        self._transfers.upload(block, layout, host)

    def download(self, block: Block, layout: Layout) -> NDArray[Any]:
        return self._transfers.download(block, layout)

    def copy(self, dst: Block, dst_layout: Layout, src: Block, src_layout: Layout) -> None:
        self._transfers.copy(dst, dst_layout, src, src_layout)

    def array(self, block: Block, layout: Layout, *, writable: bool) -> Any:
        """CuPy has no read-only arrays. It holds float8 but cannot compute with it: `.view("uint8")` can.

        The array shares ownership of the memory, so one that a function keeps never shows another tensor.
        """
        strides = tuple(stride * layout.itemsize for stride in layout.strides)
        return self._device.cupy.ndarray(
            layout.shape, DTYPES[layout.dtype], block.owner + layout.byte_offset, strides
        )

    @contextmanager
    def user_code(self) -> Iterator[None]:
        self._device.activate()
        with ExitStack() as stack:
            if self._cupy_cache is not None:
                stack.callback(self._cupy_cache.settle)
            stack.enter_context(self._device.stream)
            torch = sys.modules.get("torch")
            if torch is not None and torch.cuda.is_available():
                stream = torch.cuda.ExternalStream(self._device.stream.ptr, device=self._device.ordinal)
                stack.enter_context(torch.cuda.stream(stream))
            yield

    def prepare(self, signature: Signature) -> Plan:
        if custom.handles(signature):
            return custom.prepare(self, signature, CudaC(self._device))
        if signature.kind == "library":
            return self._from_table(signature)
        if signature.kind in elementwise.KINDS:
            return elementwise.prepare(self, signature, render.CUDA, self._launcher)
        if signature.kind == "concat":
            return concat.prepare(self, signature)
        if signature.kind == "matmul":
            return matmul.prepare(self, self._device, self._libraries, signature)
        if signature.kind in ("reduce", "softmax"):
            return reduction.prepare(self, self._device, signature)
        if signature.kind == "totals":
            return totals.prepare(signature, render.CUDA, self._launcher)
        if signature.kind in ("spmm", "sddmm"):
            return sparse.prepare(self, self._device, self._cusparse, signature)
        if signature.kind == "topk":
            return topk.prepare(self, self._device, signature)
        raise ValueError(f"the CUDA back end has no op {signature.kind!r}")

    def _from_table(self, signature: Signature) -> Plan:
        if not library.TABLE[signature.params["function"]].has_kernel:
            return library.prepare(self._library, signature)
        return with_staging(self, signature, partial(indexing.through_indices, self, self._device))

    def _launcher(self, function: int, lines: int) -> Callable[[bytes], None]:
        return partial(self._device.launch, function, -(-lines // THREADS), THREADS)

    def load(self, source: KernelSource, binary: bytes) -> int:
        return self._device.load(binary, source.name)

    def recorder(self) -> Recorder:
        return CudaRecorder(self, self._device, lambda source: self._transfers.load(source))

    def fence(self) -> Callable[[], None]:
        device = self._device
        with self._fatal():
            event = device.mark(device.stream)
        downloads = self._transfers.unfinished()

        def wait() -> None:
            with self._fatal():
                # Downloads first, so that they are copied out while later kernels still run.
                for slot in downloads:
                    slot.finish()
                event.synchronize()
                self._memory.share()

        return wait

    def is_idle(self) -> bool:
        with self._fatal():
            return self._device.is_idle()

    def card(self) -> str:
        return peers.card(self._device)

    def communicator(self, path: str, rank: int, size: int) -> Communicator:
        return peers.open_communicator(self, self._device, path, rank, size)

    def stamp(self) -> Any:
        self._device.activate()
        return self._device.mark(self._device.stream, timed=True)

    def reach(self, stamp: Any) -> None:
        with self._fatal():
            stamp.synchronize()

    def between(self, first: Any, second: Any) -> float:
        self._device.activate()
        return float(self._device.cupy.cuda.get_elapsed_time(first, second)) / 1e3

    def check(self) -> None:
        self.is_idle()

    @contextmanager
    def _fatal(self) -> Iterator[None]:
        """Surrounds calls that fail only when the device has: after that, no result can be trusted."""
        try:
            self._device.activate()
            yield
        except self._device.errors as error:
            raise lost(error) from error
