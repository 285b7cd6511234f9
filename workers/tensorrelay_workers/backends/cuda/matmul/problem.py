"""A matmul as its kernels and cuBLAS want it: five strided matrices under the fewest batch axes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.backends.cuda.kernels import Axes
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.signature import Signature


class Matrix(NamedTuple):
    """Offsets and strides count elements. An axis of one element has a stride of 0."""

    position: int
    """Which of the launch's blocks holds it; negative for a scale that was not given."""
    dtype: str
    offset: int
    row: int
    column: int
    batch: Shape

    @property
    def given(self) -> bool:
        return self.position >= 0

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    def address(self, blocks: Sequence[Block]) -> int:
        return blocks[self.position].address + self.offset * self.itemsize if self.given else 0

    def transposed(self) -> "Matrix":
        return self._replace(row=self.column, column=self.row)


class Problem(NamedTuple):
    """The scales are seen at the shape of `out`."""

    lhs: Matrix
    rhs: Matrix
    out: Matrix
    lhs_scale: Matrix
    rhs_scale: Matrix
    batch: Shape
    m: int
    n: int
    k: int
    accumulator: str

    @classmethod
    def of(cls, signature: Signature) -> "Problem":
        lhs, _, out = (operand.layout for operand in signature.operands[:3])
        *batch, m, n = out.shape
        found = {}
        for position, (role, _, _, layout) in enumerate(signature.operands):
            steps = [step * (extent > 1) for extent, step in zip(layout.shape, layout.strides, strict=True)]
            if role.endswith("_scale"):
                steps.insert(len(batch) + (role == "lhs_scale"), 0)
            found[role] = Matrix(position, layout.dtype, layout.offset, steps[-2], steps[-1], (*steps[:-2],))
        absent = Matrix(-1, "float32", 0, 0, 0, (0,) * len(batch))
        a, b, c, a_scale, b_scale = (found.get(role, absent) for role in cls._fields[:5])
        whole = cls(
            a, b, c, a_scale, b_scale, (*batch,), m, n, lhs.shape[-1], signature.params["accumulator"]
        )
        return whole._collapsed()._folded()

    @property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix, Matrix, Matrix]:
        return self.lhs, self.rhs, self.out, self.lhs_scale, self.rhs_scale

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @property
    def axes(self) -> Axes:
        return Axes(self.batch, tuple(matrix.batch for matrix in self.matrices))

    def transposed(self) -> "Problem":
        """The same work, as `out.T = rhs.T @ lhs.T`."""
        lhs, rhs, out, lhs_scale, rhs_scale = (matrix.transposed() for matrix in self.matrices)
        return Problem(
            rhs, lhs, out, rhs_scale, lhs_scale, self.batch, self.n, self.m, self.k, self.accumulator
        )

    def part(self, index: Shape, batches: int, rows: range, columns: range) -> "Problem":
        """These rows and columns of `batches` results along the last batch axis, from the one at `index`."""

        def cut(at: int, matrix: Matrix) -> Matrix:
            offset = sum(where * step for where, step in zip(index, matrix.batch, strict=True))
            # The columns of lhs and the rows of rhs run along k, which stays whole.
            offset += (at != 1) * rows.start * matrix.row + (at != 0) * columns.start * matrix.column
            return matrix._replace(offset=matrix.offset + offset, batch=matrix.batch[-1:] or (0,))

        return self._each(cut)._replace(batch=(batches,), m=len(rows), n=len(columns))

    def _each(self, change: Callable[[int, Matrix], Matrix]) -> "Problem":
        lhs, rhs, out, lhs_scale, rhs_scale = (change(*each) for each in enumerate(self.matrices))
        return self._replace(lhs=lhs, rhs=rhs, out=out, lhs_scale=lhs_scale, rhs_scale=rhs_scale)

    def _collapsed(self) -> "Problem":
        axes = Axes.of(self.batch, *self.axes.strides)
        return self._each(lambda at, matrix: matrix._replace(batch=axes.strides[at]))._replace(
            batch=axes.shape
        )

    def _folded(self) -> "Problem":
        """A batch that shares its rhs is one taller matrix, which reads that rhs once."""
        if not self.batch or self.rhs.batch[-1] or self.rhs_scale.batch[-1]:
            return self
        if self.m > 1 and any(
            each.batch[-1] != self.m * each.row for each in (self.lhs, self.out, self.lhs_scale)
        ):
            return self

        def fold(at: int, matrix: Matrix) -> Matrix:
            row = matrix.batch[-1] if self.m == 1 and at != 1 else matrix.row
            return matrix._replace(row=row, batch=matrix.batch[:-1])

        return self._each(fold)._replace(batch=self.batch[:-1], m=self.m * self.batch[-1])
