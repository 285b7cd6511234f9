"""A matmul signature in the shape that the planners work on."""

from typing import NamedTuple

from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import Signature


class Matrix(NamedTuple):
    position: int
    """Which of the launch's blocks it lies in."""
    layout: Layout

    @property
    def down(self) -> int:
        return self.layout.strides[-2]

    @property
    def across(self) -> int:
        return self.layout.strides[-1]

    def transposed(self) -> "Matrix":
        rank = len(self.layout.shape)
        return Matrix(self.position, self.layout.permute((*range(rank - 2), rank - 1, rank - 2)))


class Product(NamedTuple):
    """The scales are matrices too, broadcast to the shape of `out`."""

    lhs: Matrix
    rhs: Matrix
    out: Matrix
    lhs_scale: Matrix | None
    rhs_scale: Matrix | None

    @classmethod
    def of(cls, signature: Signature) -> "Product":
        found = {each.role: Matrix(at, each.layout) for at, each in enumerate(signature.operands)}
        shape = found["out"].layout.shape

        def scale(role: str) -> Matrix | None:
            if role not in found:
                return None
            position, layout = found[role]
            *batch, step = layout.strides
            strides = (*batch, step, 0) if role == "lhs_scale" else (*batch, 0, step)
            return Matrix(position, layout._replace(shape=shape, strides=strides))

        return cls(found["lhs"], found["rhs"], found["out"], scale("lhs_scale"), scale("rhs_scale"))

    @property
    def sizes(self) -> tuple[int, int, int]:
        """m, n and k."""
        *_, m, n = self.out.layout.shape
        return m, n, self.lhs.layout.shape[-1]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.out.layout.shape[:-2]

    def transposed(self) -> "Product":
        """The same op, seen as outᵀ = rhsᵀ @ lhsᵀ."""
        lhs_scale, rhs_scale = (each and each.transposed() for each in (self.rhs_scale, self.lhs_scale))
        return Product(
            self.rhs.transposed(), self.lhs.transposed(), self.out.transposed(), lhs_scale, rhs_scale
        )

    def folded(self) -> "Product":
        """Batches that share one rhs become more rows, where strides allow, so that rhs is read once."""
        if not self.batch:
            return self
        count, m = self.batch[-1], self.sizes[0]
        shared = all(each is None or each.layout.strides[-3] == 0 for each in (self.rhs, self.rhs_scale))
        stacked = m == 1 or all(
            each is None or each.layout.strides[-3] == m * each.down
            for each in (self.lhs, self.out, self.lhs_scale)
        )
        if count > 1 and not (shared and stacked):
            return self

        def fold(matrix: Matrix, *, grows: bool = True) -> Matrix:
            position, layout = matrix
            rows = layout.shape[-2] * (count if grows else 1)
            down = layout.strides[-3] if grows and m == 1 and count > 1 else matrix.down
            shape, strides = (
                (*layout.shape[:-3], rows, layout.shape[-1]),
                (*layout.strides[:-3], down, matrix.across),
            )
            return Matrix(position, layout._replace(shape=shape, strides=strides))

        lhs_scale, rhs_scale = (each and fold(each) for each in (self.lhs_scale, self.rhs_scale))
        return Product(
            fold(self.lhs), fold(self.rhs, grows=False), fold(self.out), lhs_scale, rhs_scale
        ).folded()
