"""The products that `linalg` spells in its own way."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorrelay._ir.errors import BadMatrix
from tensorrelay._ops import checks
from tensorrelay.numpy import _base, _indexing, _products
from tensorrelay.numpy._creation import eye, zeros_like
from tensorrelay.numpy.linalg._operands import squares
from tensorrelay.numpy.linalg._solvers import inv
from tensorrelay_workers.protocol.errors import UsageError


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    x, y = _base.arrays(x1, x2)
    if any(each.shape[checks.axis("cross", axis, each.shape)] != 3 for each in (x, y)):
        raise UsageError(f"cross: needs 3 elements along axis {axis}, got shapes {x.shape} and {y.shape}")
    return _products.cross(x, y, axis=axis)


def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return _indexing.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return _products.trace(x, offset, -2, -1, dtype)


def outer(x1: Any, x2: Any, /) -> Any:
    x, y = _base.arrays(x1, x2)
    if x.ndim != 1 or y.ndim != 1:
        raise UsageError(f"outer: needs two vectors, got shapes {x.shape} and {y.shape}")
    return _products.outer(x, y)


def matrix_power(a: Any, n: int) -> Any:
    x, n = squares("matrix_power", a), checks.integer("matrix_power", "n", n)
    if n == 0:
        return zeros_like(x) + eye(x.shape[-1], dtype=x.dtype, device=x.device)
    result = x = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = _products.matmul(result, result)
        result = _products.matmul(result, x) if bit == "1" else result
    return result


def multi_dot(arrays: Sequence[Any], *, out: Any = None) -> Any:
    """In the order that takes the fewest multiplications. The first and the last may be vectors."""
    given = _base.arrays(*arrays)
    if len(given) < 2:
        raise UsageError(f"multi_dot: needs two arrays or more, got {len(given)}")
    if len(given) == 2:
        return _products.dot(given[0], given[1], out)
    first, *inner, last = given
    if first.ndim not in (1, 2) or last.ndim not in (1, 2) or any(x.ndim != 2 for x in inner):
        raise BadMatrix(f"multi_dot: needs matrices, got shapes {', '.join(str(x.shape) for x in given)}")
    sizes = [
        len(first) if first.ndim == 2 else 1,
        *map(len, given[1:]),
        last.shape[1] if last.ndim == 2 else 1,
    ]
    return _base.into("multi_dot", out, _chained(given, (*sizes,)))


def _chained(given: Sequence[Any], sizes: tuple[int, ...]) -> Any:
    if len(given) == 1:
        return given[0]
    _, at = _cheapest(sizes)
    return _products.matmul(_chained(given[:at], sizes[: at + 1]), _chained(given[at:], sizes[at:]))


@functools.lru_cache(1 << 14)
def _cheapest(sizes: tuple[int, ...]) -> tuple[int, int]:
    """For matrices whose sides are neighbouring sizes: the least cost, and where the last product falls."""
    costs = (
        (_cheapest(sizes[: at + 1])[0] + _cheapest(sizes[at:])[0] + sizes[0] * sizes[at] * sizes[-1], at)
        for at in range(1, len(sizes) - 1)
    )
    return min(costs, default=(0, 0))
