"""Bounds on the values of integer tensors, by which the driver knows an index to be in range."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorrelay._ir.program import Loop
from tensorrelay_workers.protocol.dtypes import DType

Interval: TypeAlias = tuple[int, int]
"""No value is less than the first, or greater than the second."""


def _at_corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    """For a function that is monotonic in each operand."""
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


_RULES: dict[str, Callable[..., Interval | None]] = {
    "astype": lambda a: a,
    "add": functools.partial(_at_corners, operator.add),
    "subtract": functools.partial(_at_corners, operator.sub),
    "multiply": functools.partial(_at_corners, operator.mul),
    "minimum": functools.partial(_at_corners, min),
    "maximum": functools.partial(_at_corners, max),
    "floor_divide": lambda a, b: _at_corners(operator.floordiv, a, b) if b[0] > 0 else None,
    "remainder": lambda a, b: (0, b[1] - 1) if b[0] > 0 else None,
}


@functools.cache
def limits(dtype: DType) -> Interval:
    """Of an integer dtype."""
    values = 1 << 8 * dtype.itemsize
    return (-values // 2, values // 2 - 1) if dtype.kind == "i" else (0, values - 1)


def has_rule(loop: Loop) -> bool:
    return loop.op in _RULES and all(dtype.is_integer for dtype in (loop.dtype, *loop.takes))


def of_result(loop: Loop, operands: Sequence[Interval]) -> Interval | None:
    """None if nothing is known, as where a cast or the op may wrap."""
    if not all(map(within, operands, map(limits, loop.takes))):
        return None
    result = _RULES[loop.op](*operands)
    return result if result and within(result, limits(loop.dtype)) else None


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
