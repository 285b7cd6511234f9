"""Plans for `spmm` and `sddmm`: cuSPARSE where it suits, and otherwise the kernels of those names."""

import ctypes
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends import sparse
from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.device import Device, linear_geometry
from tensorrelay_workers.backends.cuda.kernels import THREADS, words
from tensorrelay_workers.backends.cuda.sparse_library import Cusparse
from tensorrelay_workers.protocol.signature import Signature

_WARP = 32


def prepare(backend: Backend, device: Device, library: Cusparse, signature: Signature) -> Plan:
    return sparse.prepare(backend, signature, lambda problem: _plan(device, library, problem))


def _plan(device: Device, library: Cusparse, problem: sparse.Problem) -> Plan:
    shift = _lanes(problem).bit_length() - 1
    grid = -(-(problem.output.size << shift) // THREADS)
    head, pack = words(1 << shift, shift), problem.packer()

    def arguments(blocks: Sequence[Block], scalars: Sequence[Any]) -> bytes:
        return head + pack(blocks, scalars)

    def bind(programs: Sequence[Any]) -> Launch:
        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            device.launch(programs[0], grid, THREADS, arguments(blocks, scalars))

        def instead(stream: int, packed: bytes) -> None:
            device.enqueue(stream, programs[0], linear_geometry(grid, THREADS), (ctypes.c_char_p * 1)(packed))

        return library.bind(problem, arguments, instead) or launch

    source = kernels.source(problem.signature.kind, problem.defines(), headers=("sparse.cuh",))
    source = source._replace(text=source.text.replace('#include "sparse.h"', sparse.header()))
    return Plan((source,), bind, recordable=True)


def _lanes(problem: sparse.Problem) -> int:
    """About how many threads a sum is worth. In a wide product, neighbours read along a line instead."""
    if problem.samples:
        return max(1, min(problem.width // 4, _WARP))
    return max(1, min(problem.entries // problem.rows, _WARP // problem.width))
