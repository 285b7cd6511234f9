"""Distinct values, and sets of them. All but `isin` block, as their shapes depend on the values."""

import math
from typing import Any, NamedTuple

from tensorrelay._ir.site import here
from tensorrelay._ops import blocking, checks, ordering
from tensorrelay.numpy import _creation, _math
from tensorrelay.numpy._base import arrays, asarray
from tensorrelay.numpy._calculus import diff
from tensorrelay.numpy._host import takes_labels
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy._masks import flatnonzero
from tensorrelay.numpy._scans import cumsum
from tensorrelay.numpy._shapes import moveaxis
from tensorrelay.numpy._sorting import argsort, lexsort, searchsorted, sort

__all__ = [
    "intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip

_FEW_TO_SEARCH = 8
"""Up to this many test elements, comparing with each in one fused kernel beats a search."""


class UniqueAllResult(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCountsResult(NamedTuple):
    values: Any
    counts: Any


class UniqueInverseResult(NamedTuple):
    values: Any
    inverse_indices: Any


def _firsts(ordered: Any, equal_nan: bool) -> Any:
    """Whether each element, or each row of a matrix, starts a run of equal ones."""
    later, earlier = ordered[1:], ordered[:-1]
    firsts = _creation.ones_like(ordered[:, 0] if ordered.ndim > 1 else ordered, bool)
    if ordered.ndim > 1:
        firsts[1:] = (later != earlier).any(1)
    elif equal_nan and ordered.dtype.kind not in "biu":
        firsts[1:] = (later != earlier) & ~(_math.isnan(later) & _math.isnan(earlier))
    else:
        firsts[1:] = later != earlier
    return firsts


def _lengths(starts: Any, total: int) -> Any:
    return diff(starts, append=total) if len(starts) else starts.copy()


def _tallied(x: Any, equal_nan: bool, with_counts: bool) -> tuple[Any, Any]:
    """Each worker first drops its own repeats, so that only distinct values travel."""
    is_real = x.dtype.kind != "c"
    ordered = ordering.sort_shards(here("unique"), x) if is_real else sort(x)
    if is_real and x._spec.placement.axis is not None:
        starts = flatnonzero(firsts := _firsts(ordered, equal_nan))
        if not with_counts:
            ordered = sort(ordered[firsts])
        elif 4 * len(starts) > len(x):  # Carrying the counts along would cost more than it saves.
            ordered = sort(ordered)
        else:
            order = argsort(values := ordered[firsts])
            values, lengths = values[order], _lengths(starts, len(x))[order]
            firsts = _firsts(values, equal_nan)
            return values[firsts], _lengths((cumsum(lengths) - lengths)[firsts], len(x))
    firsts = _firsts(ordered, equal_nan)
    return ordered[firsts], _lengths(flatnonzero(firsts), len(x)) if with_counts else None


@takes_labels(1)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The values are always sorted."""
    x = asarray(ar)
    blocking.refuse_in_capture(here("unique"), x)
    axis = None if axis is None else checks.axis("unique", axis, x.shape)
    items = x.reshape(-1) if axis is None else moveaxis(x, axis, 0)
    if items.ndim == 1 and not (return_index or return_inverse):
        values, counts = _tallied(items, equal_nan, return_counts)
        return (values, counts) if return_counts else values
    if items.ndim == 1:
        firsts = _firsts(items[order := argsort(items)], equal_nan)
    else:
        width = math.prod(items.shape[1:])
        rows = items.reshape(len(items), width) if width else _creation.zeros((len(items), 1), like=x)
        firsts = _firsts(rows[order := lexsort(rows.T[::-1])], equal_nan)
    indices = order[firsts]
    results = [moveaxis(items[indices], 0, axis or 0), *[indices] * bool(return_index)]
    if return_inverse:
        inverse = _creation.empty_like(order)
        inverse[order] = cumsum(firsts) - 1
        results.append(inverse.reshape(x.shape, copy=True) if axis is None and x.ndim != 1 else inverse)
    if return_counts:
        results.append(_lengths(flatnonzero(firsts), len(items)))
    return tuple(results) if results[1:] else results[0]


def unique_all(x: Any, /) -> UniqueAllResult:
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: Any, /) -> UniqueCountsResult:
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: Any, /) -> Any:
    return unique(x, equal_nan=False)


@takes_labels(2)
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Any:
    x, given = arrays(element, test_elements)
    tests = given.reshape(-1)
    if len(tests) <= _FEW_TO_SEARCH:
        found = _creation.zeros_like(x, bool)
        for at in range(len(tests)):
            found = found | (x == tests[at])
    else:
        tests = sort(tests)
        found = tests.take(_math.minimum(searchsorted(tests, x), len(tests) - 1)) == x
    return ~found if invert else found


@takes_labels(2)
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(concatenate(arrays(ar1, ar2), None))


def _as_sets(ar1: Any, ar2: Any, assume_unique: bool) -> list[Any]:
    return [x.reshape(-1) if assume_unique else unique(x) for x in arrays(ar1, ar2)]


@takes_labels(2)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    if not return_indices:
        both = sort(concatenate(_as_sets(ar1, ar2, assume_unique)))
        return both[:-1][both[1:] == both[:-1]]
    (first, first_at), (second, second_at) = (unique(x, return_index=True) for x in arrays(ar1, ar2))
    order = argsort(both := concatenate([first, second]))
    both, origins = both[order], concatenate([first_at, second_at])[order]
    is_pair = both[1:] == both[:-1]
    return both[:-1][is_pair], origins[:-1][is_pair], origins[1:][is_pair]


@takes_labels(2)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values, counts = unique_counts(concatenate(_as_sets(ar1, ar2, assume_unique)))
    return values[counts == 1]


@takes_labels(2)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    first, second = _as_sets(ar1, ar2, assume_unique)
    return first[isin(first, second, invert=True)]
