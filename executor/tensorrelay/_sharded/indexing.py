"""Reading, writing and counting through integer arrays, across workers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorrelay._arrays import creation, elementwise, indexing, keys, library, manipulation, promotion
from tensorrelay._arrays import functions as fn
from tensorrelay._arrays.axes import axis_of
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks
from tensorrelay._sharded.align import agreed, broadcast_axis, hosted, is_split, line_up, shape_of, undivided
from tensorrelay._sharded.reductions import combined, reaching
from tensorrelay._sharded.split import along, misfit
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import resized

_ALL = slice(None)


def index_of(op: str, value: Any, *, masks: bool = False) -> Any:
    if isinstance(value, ShardedTensor):
        keys.index_of(op, value._shards[0], masks=masks)
        return value
    return keys.index_of(op, value, masks=masks)


def _relative(
    site: str, part: DenseTensor, index: Any, length: int, start: int, stop: int
) -> tuple[Any, Any]:
    """Which of these indices into the whole axis a shard has, and where; 0 for those that it has not."""
    zero = creation.full(part._buffer.driver, site, (), 0, "int64", part.worker, ())
    # Taking from this is the check that every index is in range.
    checked = indexing.taken(site, manipulation.broadcast_to(zero, length), index, 0)
    whole = checked + elementwise.beside(site, part, index).astype("int64")
    place = fn.where(whole < 0, whole + length, whole) - start
    mine = (place >= 0) & (place < stop - start)
    return mine, fn.where(mine, place, 0)


def _nothing(dtype: np.dtype[Any]) -> Any:
    """What changes no bit of a value that it is added to."""
    return dtype.type(-0.0 if dtype.name in FLOATS else 0)


def _flat(site: str, x: Any, axis: Any) -> tuple[Any, int]:
    x = x if axis is not None else manipulation.reshape(x, -1)
    return x, axis_of(op_of(site), axis or 0, x.shape)


@undivided
def take(site: str, x: Any, indices: Any, axis: Any = None) -> Any:
    x, axis = _flat(site, x, axis)
    indices = index_of(op_of(site), indices)
    split = x.axis if is_split(x) else None
    operands = [(x, split), (indices, indices.axis if split is None and is_split(indices) else None)]
    rows = line_up(site, operands, x if split == axis else None)
    if split != axis:
        if split is None:
            split = axis + indices.axis if is_split(indices) else None
        elif split > axis:
            split += indices.ndim - 1
        return ShardedTensor([indexing.taken(site, part, at, axis) for part, at in rows], split)
    shape, behind = (
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
        (..., *[None] * (x.ndim - axis - 1)),
    )
    return _gathered(
        site, x, rows, shape, lambda part, mine, at: (mine[behind], indexing.taken(site, part, at, axis))
    )


@undivided
def take_along_axis(site: str, x: Any, indices: Any, axis: Any = -1) -> Any:
    op = op_of(site)
    x, axis = _flat(site, x, axis)
    indices = index_of(op, indices)
    if indices.ndim != x.ndim:
        raise UsageError(f"{op}: x is {x.shape} and indices is {indices.shape}; they must have as many axes")
    shape = promotion.broadcast(op, [resized(x.shape, axis, 1), indices.shape])
    if is_split(x) and x.axis == axis:
        rows = line_up(site, [(x, axis), (indices, None)], x)
        return _gathered(
            site, x, rows, shape, lambda part, mine, at: (mine, indexing.taken_along(site, part, at, axis))
        )
    split = next((each.axis for each in (x, indices) if is_split(each)), None)
    operands = [(x, None if split == axis else broadcast_axis(x, shape, split))]
    rows = line_up(site, [*operands, (indices, broadcast_axis(indices, shape, split))])
    return ShardedTensor([indexing.taken_along(site, part, at, axis) for part, at in rows], split)


def _gathered(
    site: str, x: ShardedTensor, rows: list[Any], shape: Any, pick: Callable[..., Any]
) -> ShardedTensor:
    """Each worker gives the elements that it has, and the all-reduce lays them over each other."""
    assert x.axis is not None
    parts, nothing = [], _nothing(x.dtype)
    for (part, index), (start, stop) in zip(rows, x._split.spans, strict=True):
        mine, place = _relative(site, part, index, x.shape[x.axis], start, stop)
        if start == stop:
            parts.append(
                fn.where(
                    mine.any(),
                    nothing,
                    creation.full(x._driver, site, shape, nothing, x.dtype, part.worker, ()),
                )
            )
        else:
            mine, values = pick(part, mine, place)
            parts.append(fn.where(mine, values, nothing))
    return combined(site, parts, "sum")


@partial(undivided, target=0)
def scatter_add(site: str, x: Any, indices: Any, values: Any, axis: Any = 0) -> Any:
    scatter(site, x, indices, values, axis_of(op_of(site), axis, x.shape), adds=True)
    return x


def scatter(site: str, x: Any, indices: Any, values: Any, axis: int, *, adds: bool) -> None:
    op = op_of(site)
    indices, values = index_of(op, indices), hosted(op, values)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    while len(shape_of(values)) > len(shape) and values.shape[0] == 1:
        values = values[0, ...]
    if not checks.broadcasts(shape_of(values), shape):
        raise UsageError(
            f"{op}: the indices select {shape}, and the values {values.shape} do not broadcast to that"
        )

    def write(part: DenseTensor, index: Any, given: Any) -> None:
        if adds:
            indexing.scatter_added(site, part, index, given, axis)
        else:
            part[(*[_ALL] * axis, index)] = given

    lead = next(filter(is_split, (indices, values)), None)
    if adds and not is_split(x) and lead is not None:
        split = lead.axis + (axis if lead is indices else len(shape) - values.ndim)
        if not axis <= split < axis + indices.ndim:
            raise misfit(op, values, "the target is not split that way", "None")
        operands = [(x, None), (indices, split - axis), (values, broadcast_axis(values, shape, split))]
        _add_partial_sums(site, x, line_up(site, operands), axis)
        return

    own = x.axis if is_split(x) else None
    split = None if own in (None, axis) else own if own < axis else own + indices.ndim - 1
    rows = line_up(
        site,
        [(x, own), (indices, None), (values, broadcast_axis(values, shape, split))],
        x if isinstance(x, ShardedTensor) else None,
    )
    if own != axis:
        for row in rows:
            write(*row)
        if adds and x.dtype.name in FLOATS:
            agreed(site, x, unordered=True)
        return
    for (part, index, given), (start, stop) in zip(rows, x._split.spans, strict=True):
        # What belongs to other shards goes to one more position, which is then dropped.
        mine, place = _relative(site, part, index, x.shape[axis], start, stop)
        spare = creation.full(x._driver, site, resized(x.shape, axis, 1), 0, x.dtype, part.worker, ())
        longer = manipulation.concatenated(site, [part, spare], axis)
        write(longer, fn.where(mine, place, stop - start), given)
        elementwise.assign(site, part, longer[along(axis, 0, stop - start)])


def _add_partial_sums(site: str, x: ShardedTensor, rows: list[Any], axis: int) -> None:
    """Each worker sums its own values, and every copy of `x` gains the total."""
    sums, wide = [], library.accumulator(x.dtype.name)
    for part, index, given in rows:
        if wide != x.dtype.name:
            # The values take the target's dtype before they are summed, as they do on one worker.
            indexing.require_addable(op_of(site), x.dtype.name, given)
            given = elementwise.beside(site, part, given, x.dtype).astype(x.dtype, copy=False)
        sums.append(creation.like(site, part, _nothing(x.dtype), wide))
        indexing.scatter_added(site, sums[-1], index, given, axis)
    elementwise.assign(site, x, x + reaching(combined(site, sums, "sum"), x))


@undivided
def bincount(site: str, x: Any, weights: Any = None, minlength: Any = None) -> ShardedTensor:
    op, weights = op_of(site), hosted(op_of(site), weights)
    indexing.require_countable(op, x)
    if weights is not None and shape_of(weights) != x.shape:
        raise UsageError(f"{op}: x is {x.shape} and weights is {shape_of(weights)}; they must agree")
    axis = 0 if is_split(x) or is_split(weights) else None
    parts = [indexing.counted(site, a, b, minlength) for a, b in line_up(site, [(x, axis), (weights, axis)])]
    if axis is not None:
        return combined(site, parts, "sum")
    counts = ShardedTensor(parts, None)
    return counts if weights is None else agreed(site, counts, unordered=True)
