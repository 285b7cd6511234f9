"""Real expressions with Python's operators, in which longer formulas can be written as they are read."""

from dataclasses import dataclass
from typing import TypeAlias

from tensorrelay_workers.kernels import ir

Operand: TypeAlias = "Term | float"


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """A number beside a term takes its dtype. Comparisons give bool terms, which `&`, `|` and `~` take."""

    expr: ir.Expr

    def alike(self, other: Operand) -> "Term":
        if isinstance(other, Term):
            return other
        dtype = self.expr.dtype
        is_float = dtype in ("float32", "float64")
        return Term(ir.Constant(float(other) if is_float else int(other), dtype))

    def apply(self, op: str, *others: Operand) -> "Term":
        """A row of `ir.OPS`, with this as its first operand."""
        return Term(ir.apply(op, self.expr, *(self.alike(other).expr for other in others)))

    def cast(self, dtype: str) -> "Term":
        return Term(ir.cast(self.expr, dtype))

    def equals(self, other: Operand) -> "Term":
        return self.apply("equal", other)

    def __add__(self, other: Operand) -> "Term":
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> "Term":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Term":
        return self.alike(other) - self

    def __mul__(self, other: Operand) -> "Term":
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> "Term":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.alike(other) / self

    def __neg__(self) -> "Term":
        return self.apply("neg")

    def __abs__(self) -> "Term":
        return self.apply("abs")

    def __lt__(self, other: Operand) -> "Term":
        return self.apply("less", other)

    def __gt__(self, other: Operand) -> "Term":
        return self.apply("greater", other)

    def __ge__(self, other: Operand) -> "Term":
        return self.apply("greater_equal", other)

    def __and__(self, other: "Term") -> "Term":
        return self.cast("uint8").apply("bit_and", other.cast("uint8")).cast("bool")

    def __or__(self, other: "Term") -> "Term":
        return self.cast("uint8").apply("bit_or", other.cast("uint8")).cast("bool")

    def __invert__(self) -> "Term":
        return self.cast("uint8").apply("is_zero")

    __radd__ = __add__
    __rmul__ = __mul__


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    """At least one of the two choices is a term."""
    typed = chosen if isinstance(chosen, Term) else otherwise
    assert isinstance(typed, Term)
    return Term(ir.select(condition.expr, typed.alike(chosen).expr, typed.alike(otherwise).expr))
