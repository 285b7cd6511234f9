"""The `Backend` interface over host memory."""

import ctypes
import functools
from typing import Any

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

from tensorrelay_workers.backends import concat, custom, elementwise, library, totals
from tensorrelay_workers.backends.base import Backend, Block, Plan, Recorder
from tensorrelay_workers.backends.cpu import matmul, memory, reduction, sparse, topk
from tensorrelay_workers.backends.cpu.compiler import CCompiler
from tensorrelay_workers.backends.cpu.custom import C
from tensorrelay_workers.backends.cpu.powers import with_shortcuts
from tensorrelay_workers.backends.cpu.program import Program
from tensorrelay_workers.backends.cpu.recorder import CpuRecorder
from tensorrelay_workers.backends.cpu.spares import Spares
from tensorrelay_workers.backends.cpu.team import Team
from tensorrelay_workers.backends.library.on_numpy import OnNumpy
from tensorrelay_workers.kernels import render
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import Signature

# Linux grants memory that it does not have, and kills the process that touches it. Asking what is left
# takes a fraction of a millisecond, so it is asked each time this much more has been handed out.
_UNCHECKED_BYTES = 32 << 20

_PLANNERS = {
    "matmul": matmul.prepare,
    "topk": topk.prepare,
    "reduce": reduction.prepare,
    "softmax": reduction.prepare,
    "spmm": sparse.prepare,
    "sddmm": sparse.prepare,
}


@functools.cache
def _blas() -> Any:
    """The libraries that are loaded, NumPy's among them. Finding them reads the whole memory map."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, threads: int, memory_limit: int | None) -> None:
        super().__init__(memory_limit)
        self.compiler = CCompiler()
        self._team = Team(threads)
        self._library = OnNumpy(self)
        self._unchecked = 0
        self._spares = Spares()
        # This raises the count as well as lowering it: Ray starts workers with OMP_NUM_THREADS=1.
        _blas().limit(limits=threads)
        blas = [(each["version"], each.get("architecture"), each["num_threads"]) for each in _blas().info()]
        self.numerics = f"{self.compiler.target} NumPy {np.__version__} {blas}"

    def _allocate(self, nbytes: int) -> Block | None:
        spare = self._spares.take(nbytes) if nbytes >= memory.MAPPED else None
        fresh = max(nbytes - spare.nbytes, 0) if spare else nbytes
        if self.memory_limit is not None and self.used + nbytes + self._spares.nbytes > self.memory_limit:
            self._spares.clear()
        if self._unchecked + fresh < _UNCHECKED_BYTES:
            self._unchecked += fresh
        elif fresh <= (available := self._available()):
            self._unchecked = 0
            if available - fresh < 2 * self._spares.nbytes:
                self._spares.clear()
        else:
            self._spares.clear()
            return None
        try:
            return memory.HostBlock(nbytes, spare.mapping if spare else None)
        except (MemoryError, OSError):
            return None

    def _release(self, block: Block) -> None:
        assert isinstance(block, memory.HostBlock)
        if block.mapping is None:
            block.owner = None
        else:
            self._spares.release(block)

    def _available(self) -> int:
        return max(0, memory.available() + self._spares.nbytes - _UNCHECKED_BYTES)

    def clear(self, block: Block) -> None:
        ctypes.memset(block.address, 0, block.nbytes)

    def upload(self, block: Block, layout: Layout, host: NDArray[Any]) -> None:
        target = memory.view(block, layout)
        if host.dtype == target.dtype:
            # As plain integers, so that NumPy releases the GIL for the dtypes that are not its own too.
            bits = DType.named(layout.dtype).bits.numpy
            target, host = target.view(bits), host.view(bits)
        np.copyto(target, host, casting="equiv")

    def download(self, block: Block, layout: Layout) -> NDArray[Any]:
        return self.array(block, layout, writable=False)

    def array(self, block: Block, layout: Layout, *, writable: bool) -> NDArray[Any]:
        array = memory.view(block, layout)
        if not writable:
            array.setflags(write=False)
        return array

    def prepare(self, signature: Signature) -> Plan:
        return with_shortcuts(signature, self._prepare)

    def _prepare(self, signature: Signature) -> Plan:
        if custom.handles(signature):
            return custom.prepare(self, signature, C())
        if signature.kind == "library":
            return library.prepare(self._library, signature)
        if signature.kind in elementwise.KINDS:
            return elementwise.prepare(self, signature, render.C, self._team.launcher)
        if signature.kind == "concat":
            return concat.prepare(self, signature)
        if signature.kind == "totals":
            return totals.prepare(signature, render.C, lambda program, n: program.entry(brief=n < 4096))
        return _PLANNERS[signature.kind](self, signature, self._team)

    def load(self, source: KernelSource, binary: bytes) -> Program:
        return Program(source.name, binary)

    def recorder(self) -> Recorder:
        return CpuRecorder(self)
