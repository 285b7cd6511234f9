"""Sorting, and searching in what is sorted."""

from typing import Any

import numpy as np

from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, manipulation, ordering, selection
from tensorrelay.numpy import _math
from tensorrelay.numpy._base import arrays, asarray, scalar_if_0d
from tensorrelay.numpy._host import takes_labels
from tensorrelay.numpy._indexing import take, take_along_axis, where
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy._masks import flat_or_along
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "argpartition", "argsort", "digitize", "interp", "lexsort", "partition", "searchsorted", "sort",
    "sort_complex",
]  # fmt: skip


def _require_known(op: str, kind: str | None, order: Any) -> None:
    if kind not in (None, "quicksort", "mergesort", "heapsort", "stable", "introselect"):
        raise UsageError(f"{op}: there is no kind {kind!r}")
    if order is not None:
        raise UsageError(f"{op}: a tensor has no fields to order by. Use lexsort")


@takes_labels(1)
def sort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: Any = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Any:
    """Stable, whatever the kind."""
    _require_known("sort", kind, order)
    return ordering.sort(asarray(a), axis, descending=descending)


@takes_labels(1)
def argsort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: Any = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Any:
    """Stable, as the array API has it, unless `stable` is False."""
    _require_known("argsort", kind, order)
    x, axis = flat_or_along("argsort", a, axis)
    return ordering.argsort(x, axis, descending=descending, stable=stable is None or stable)


def lexsort(keys: Any, axis: int = -1) -> Any:
    given = arrays(*keys)
    if len({key.shape for key in given}) != 1:
        raise (UsageError if given else Unsupported)("lexsort: needs one key or more, all of one shape")
    order = argsort(given[0], axis)
    for key in given[1:]:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis), axis)
    return order


def sort_complex(a: Any) -> Any:
    x = sort(a)
    is_narrow = x.dtype.kind in "iu" and x.itemsize <= 2
    return x if x.dtype.kind == "c" else x.astype("complex64" if is_narrow else "complex128")


def _partitioned(op: str, a: Any, kth: Any, axis: int | None) -> tuple[Any, int]:
    x, axis = flat_or_along(op, a, axis)
    size = x.shape[axis]
    for rank in np.atleast_1d(np.asarray(kth)).tolist():
        if not -size <= checks.integer(op, "kth", rank) < size and x.size:
            raise UsageError(f"{op}: kth is {rank}, which is out of range for axis {axis} of size {size}")
    return x, axis


def partition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Any:
    """It sorts, which partitions at every position."""
    return sort(*_partitioned("partition", a, kth, axis), kind, order)


def argpartition(
    a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None
) -> Any:
    """It sorts, which partitions at every position."""
    return argsort(*_partitioned("argpartition", a, kth, axis), kind, order, stable=False)


@takes_labels(2)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    ordered, values = arrays(a, v)
    if sorter is not None:
        if np.shape(sorter) != ordered.shape:
            raise UsageError(
                f"searchsorted: a is {ordered.shape} and sorter is {np.shape(sorter)}; they must agree"
            )
        ordered = take(ordered, sorter)
    return scalar_if_0d(selection.searchsorted(here("searchsorted"), ordered, values, side))


def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    """If `bins` is a tensor it blocks, to see which way they run."""
    edges: Any = manipulation.tensor_or_host("digitize", bins)
    values, side = asarray(x, like=bins), "left" if right else "right"
    if values.dtype.kind == "c":
        raise Unsupported("digitize: complex numbers have no bins")
    if edges.ndim != 1 or not (edges[1:] < edges[:-1]).any():
        return searchsorted(edges, values, side)
    if (edges[1:] > edges[:-1]).any():
        raise UsageError("digitize: bins must rise or fall throughout")
    return len(edges) - searchsorted(edges[::-1], values, side)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: float | None = None) -> Any:
    points, knots, heights = arrays(x, xp, fp)
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise UsageError(
            f"interp: xp is {knots.shape} and fp is {heights.shape}; needs two vectors of one length, not 0"
        )
    points, knots = asarray(points, "float64"), asarray(knots, "float64")
    heights = asarray(heights, "complex128" if heights.dtype.kind == "c" else "float64")
    if period is not None:
        if not (period := abs(period)):
            raise UsageError("interp: period cannot be 0")
        order = argsort(knots := knots % period)
        points, knots, heights, left, right = points % period, knots[order], heights[order], None, None
        knots = concatenate([knots[-1:] - period, knots, knots[:1] + period])
        heights = concatenate([heights[-1:], heights, heights[:1]])
    at = _math.maximum(searchsorted(knots, points, "right") - 1, 0)
    slopes = concatenate([(heights[1:] - heights[:-1]) / (knots[1:] - knots[:-1]), heights[:1]])
    start, base, slope = take(knots, at), take(heights, at), take(slopes, at)
    end, top = take(knots, at + 1, mode="clip"), take(heights, at + 1, mode="clip")
    # An infinite knot or height, such as a logarithm of 0, gives NaN from one end and a value from the other.
    inside = slope * (points - start) + base
    inside = where(_math.isnan(inside), slope * (points - end) + top, inside)
    is_level = (base == top) & _math.isnan(inside) & (~_math.isnan(points) | (len(knots) == 1))
    inside = where((points == start) | is_level, base, inside)
    inside = where(points < knots[0], heights[0] if left is None else left, inside)
    return where(points > knots[-1], heights[-1] if right is None else right, inside)
