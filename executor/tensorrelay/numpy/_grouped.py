"""A ufunc's `reduceat` and `at`, which combine groups of elements in a few ops for all of the groups."""

import itertools
from collections.abc import Callable
from typing import Any

from tensorrelay._ops import blocking, indexing, manipulation, ordering, scans
from tensorrelay.numpy import _creation
from tensorrelay.numpy._indexing import put, where

Combine = Callable[..., Any]

_SAMPLED = 32
"""One in this many elements goes ahead of the rest."""
_FEW = 1 << 16
"""So many elements are sorted in less time than it takes to wait for a count."""


def doublings(length: int) -> list[int]:
    return [1 << power for power in range(max(length - 1, 0).bit_length())]


def segments(combine: Combine, x: Any, starts: Any, stops: Any, longest: int) -> Any:
    """Combines each `x[start:stop]`, none of which is empty, in an order of its own.

    Neighbouring rows are combined in pairs, and those in pairs again. On each such level a segment takes
    the rows at its two ends that have no partner within it.
    """
    total, low, high = x.take(starts, 0), starts + 1, stops
    for level in range((longest - 1).bit_length()):
        if level:
            x, low, high = combine(x[:-1:2], x[1::2]), (low + 1) >> 1, high >> 1
        for end, row in (low, low.clip(max=len(x) - 1)), (high, high - 1):
            is_single = ((low < high) & (end & 1 == 1))[(..., *[None] * (x.ndim - 1))]
            total = where(is_single, combine(total, x.take(row, 0)), total)
    return total


# In the rest, `flat` is a vector of positions in `x`, in C order, and `values` has an element for each.


def add_at(x: Any, flat: Any, values: Any) -> None:
    vector = x.reshape(-1, copy=not x.flags.c_contiguous or None)
    indexing.scatter_add(vector, flat, values)
    if not x.flags.c_contiguous:
        x[...] = vector.reshape(x.shape)


def combine_at(combine: Combine, x: Any, flat: Any, values: Any) -> None:
    """For a function whose order does not matter."""
    order = ordering.argsort(flat)
    flat, values = flat[order], values[order]
    # Each run of equal positions ends in its total, and of a scatter's duplicates the last wins.
    for shift in doublings(len(flat)):
        later = values[shift:]
        combine(values[:-shift], later, out=later, where=flat[shift:] == flat[:-shift])
    put(x, flat, combine(x.take(flat), values))


def extreme_at(combine: Combine, x: Any, flat: Any, values: Any) -> None:
    """For a function such as `maximum`, which may meet a value twice.

    Where many values share a position, few can beat a sample of them, and only those few are sorted.
    """
    if len(flat) > max(_FEW, 4 * x.size) and x._stream.capture() is None:
        flat, values = flat.copy(), values.copy()  # Either may be a view of `x`.
        extreme_at(combine, x, flat[::_SAMPLED], values[::_SAMPLED])
        held = x.take(flat)
        beats = combine(held, values) != held
        flat, values = flat[beats], values[beats]
    combine_at(combine, x, flat, values)


def apply_at(site: str, function: Combine, x: Any, flat: Any, *values: Any) -> None:
    """For any function. It blocks, and takes a round for each time that the commonest position is named."""
    if not len(flat):
        return
    order, steps = ordering.argsort(flat), _creation.arange(len(flat), like=x)
    ordered = flat[order]
    firsts = where(ordered != manipulation.roll(ordered, 1), steps, 0)
    rounds = steps - scans.scan(site, "max", firsts, 0)
    order = order[ordering.argsort(rounds)]
    flat, *operands = (each[order] for each in (flat, *values))
    ends = blocking.read(site, indexing.bincount(rounds)).cumsum().tolist()
    for own in itertools.starmap(slice, itertools.pairwise([0, *ends])):
        put(x, flat[own], function(x.take(flat[own]), *(each[own] for each in operands)))
