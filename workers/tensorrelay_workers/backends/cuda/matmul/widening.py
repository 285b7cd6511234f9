"""Brings a panel of an 8-bit operand to a 16-bit float type, in scratch memory."""

import math
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends.base import Block, Launch
from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.kernels import THREADS, words
from tensorrelay_workers.backends.cuda.matmul.problem import Matrix
from tensorrelay_workers.kernels.args import line_size
from tensorrelay_workers.kernels.render import STORAGE, convert
from tensorrelay_workers.kernels.source import KernelSource

_GROUP = 8


def source(matrix: Matrix, dtype: str) -> KernelSource:
    """It also serves any panel that is cut at multiples of 16."""
    lying = matrix.transposed() if _is_by_columns(matrix) else matrix
    line = min(line_size(1, lying.offset, (*lying.batch, lying.row, lying.column)), _GROUP)
    defines: dict[str, int | str] = {
        "NARROW": STORAGE[matrix.dtype],
        "WIDE": STORAGE[dtype],
        "WIDEN(x)": convert(convert("(x)", matrix.dtype, "float32"), "float32", dtype),
        "LINE": line,
    }
    return kernels.source("matmul_widen", defines)


class Panel:
    """Keeps the order in which the operand lies, so that both reads and writes are coalesced."""

    def __init__(self, matrix: Matrix, shape: tuple[int, int, int], dtype: str, position: int) -> None:
        """`shape` has the batches first. `position` is that of the scratch memory among the blocks."""
        batches, rows, columns = shape
        by_columns = _is_by_columns(matrix)
        lying, lines, length = (matrix.transposed(), columns, rows) if by_columns else (matrix, rows, columns)
        batches, pitch = batches if any(matrix.batch) else 1, -(-length // _GROUP) * _GROUP
        wide = Matrix(position, dtype, 0, pitch, 1, (lines * pitch * (batches > 1),))
        self.wide = wide.transposed() if by_columns else wide
        self.nbytes = math.prod((batches, lines, pitch, wide.itemsize))
        self._narrow = matrix
        self._geometry = words(batches, lines, length, *matrix.batch, lying.row, lying.column, pitch)

    def bind(self, device: Device, function: int) -> Launch:
        grid = -(-self.nbytes // (self.wide.itemsize * _GROUP * THREADS))

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            addresses = words(self._narrow.address(blocks), self.wide.address(blocks))
            device.launch(function, grid, THREADS, addresses + self._geometry)

        return launch


def _is_by_columns(matrix: Matrix) -> bool:
    return 0 < abs(matrix.row) < abs(matrix.column)
