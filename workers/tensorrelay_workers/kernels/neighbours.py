"""`nextafter` and `spacing`. They step through a float's own bits, so a small float is not widened first."""

import math

from tensorrelay_workers.kernels import ir
from tensorrelay_workers.kernels.formulas import Term, where
from tensorrelay_workers.protocol.dtypes import DType


def _wide(x: ir.Expr) -> Term:
    return Term(ir.cast(x, ir.arithmetic_type(x.dtype)))


def _bits(x: ir.Expr) -> Term:
    return Term(ir.reinterpret(x, DType.named(x.dtype).bits))


def _nextafter(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    start, goal, bits = _wide(x), _wide(y), _bits(x)
    moved = where(where(start > 0, goal > start, goal < start), bits + 1, bits - 1)
    smallest = _bits(y).apply("bit_and", 1 << 8 * DType.named(x.dtype).itemsize - 1) + 1
    stepped = where(
        start.equals(goal) | goal.apply("isnan"), _bits(y), where(start.equals(0), smallest, moved)
    )
    return ir.reinterpret(where(start.apply("isnan"), bits, stepped).expr, x.dtype)


def _spacing(x: ir.Expr) -> ir.Expr:
    """NumPy steps away from zero, but upwards from either zero and from any float16."""
    start, bits = _wide(x), _bits(x)
    moved = where(start < 0, bits - 1, bits + 1) if x.dtype == "float16" else bits + 1
    gap = _wide(ir.reinterpret(where(start.equals(0), 1, moved).expr, x.dtype)) - start
    return ir.cast(where(start.apply("isfinite"), gap, math.nan).expr, x.dtype)


def value(op: str, *operands: ir.Expr) -> ir.Expr:
    return _nextafter(*operands) if op == "nextafter" else _spacing(*operands)
