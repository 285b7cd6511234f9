"""Ranges and random numbers as expressions. Each element depends on its position and some scalars alone."""

from collections.abc import Callable

from tensorrelay_workers.kernels import ir
from tensorrelay_workers.kernels.ir import Expr, apply, cast
from tensorrelay_workers.protocol.dtypes import FLOATS, INTEGERS


def _affine(x: Expr, factor: Expr, shift: Expr) -> Expr:
    return apply("add", apply("mul", x, factor), shift)


def _arange(dtype: str, at: Expr, start: Expr, second: Expr) -> Expr:
    """The step is the difference of the first two elements, as in NumPy. Integers come as uint64."""
    arithmetic = ir.arithmetic_type(dtype) if dtype in FLOATS else "uint64"
    start, second = cast(start, arithmetic), cast(second, arithmetic)
    value = _affine(cast(at, arithmetic), apply("sub", second, start), start)
    if dtype in FLOATS:
        for position, given in enumerate((start, second)):
            value = ir.select(apply("equal", at, ir.Constant(position, "int64")), given, value)
    return value


def _linspace(dtype: str, at: Expr, start: Expr, factor: Expr, divisor: Expr, last: Expr, stop: Expr) -> Expr:
    """`at / divisor * factor + start`, but `stop` at the position `last`."""
    value = _affine(apply("div", cast(at, "float64"), divisor), factor, start)
    value = ir.select(apply("equal", at, last), stop, value)
    return apply("floor", value) if dtype in INTEGERS else value


def _bits(dtype: str, at: Expr, key: Expr, stream: Expr) -> Expr:
    return apply("random_bits", key, stream, cast(at, "uint64"))


def _uniform(dtype: str, at: Expr, key: Expr, stream: Expr, low: Expr, width: Expr, *bounds: Expr) -> Expr:
    """The dtype holds the least and the greatest value exactly, so rounding takes none beyond them."""
    value = _affine(apply("random_uniform", key, stream, cast(at, "uint64")), width, low)
    return apply("min", apply("max", value, bounds[0]), bounds[1])


def _normal(dtype: str, at: Expr, key: Expr, stream: Expr, loc: Expr, scale: Expr) -> Expr:
    return _affine(apply("random_normal", key, stream, cast(at, "uint64")), scale, loc)


VALUES: dict[str, Callable[..., Expr]] = {
    "position": lambda dtype, at: at,
    "arange": _arange,
    "linspace": _linspace,
    "bits": _bits,
    "uniform": _uniform,
    "normal": _normal,
}
"""For each of the protocol's SEQUENCES: its value before the cast to the dtype that it is given."""
