"""Other shapes, joins, sorts and running sums."""

import math
from collections.abc import Sequence
from typing import Any

from tensorrelay._arrays import functions as fn
from tensorrelay._arrays import library, manipulation, ordering, reductions
from tensorrelay._arrays.axes import axes_of, axis_of
from tensorrelay._core import views
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks, collectives, memory
from tensorrelay._sharded import placing
from tensorrelay._sharded.align import agreed, is_split, line_up, undivided
from tensorrelay._sharded.keys import viewed
from tensorrelay._sharded.linalg import everywhere
from tensorrelay._sharded.reductions import partial
from tensorrelay._sharded.split import Split, along, misfit
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, resized

_SMALL = 2.0**-64


def permute_dims(site: str, x: ShardedTensor, axes: Any) -> ShardedTensor:
    order = manipulation.order_of(x.shape, axes)
    return viewed(
        x,
        lambda part: manipulation.permute_dims(part, order),
        None if x.axis is None else order.index(x.axis),
    )


def expand_dims(site: str, x: ShardedTensor, axis: Any = 0) -> Any:
    return x[manipulation.expanding(op_of(site), x.ndim, axis)]


def squeeze(site: str, x: ShardedTensor, axis: Any = None) -> Any:
    return x[manipulation.squeezing(x.shape, axis)]


def broadcast_to(site: str, x: ShardedTensor, shape: Any) -> ShardedTensor:
    op = op_of(site)
    wanted = views.extents(op, shape)
    if x.axis is None:
        return ShardedTensor([manipulation.broadcast_to(part, wanted) for part in x._shards], None)
    if not checks.broadcasts(x.shape, wanted):
        raise UsageError(f"{op}: x is {x.shape}, which does not broadcast to {wanted}")
    axis = x.axis + len(wanted) - x.ndim
    if wanted[axis] != x.shape[x.axis]:
        raise misfit(op, x, "it would repeat along its split axis", "None")
    shapes = [resized(wanted, axis, stop - start) for start, stop in x._split.spans]
    return ShardedTensor([*map(manipulation.broadcast_to, x._shards, shapes)], axis)


@undivided
def reshape(site: str, x: ShardedTensor, shape: Any, *, copy: bool | None = None) -> ShardedTensor:
    op = op_of(site)
    wanted = views.solved(op, x._outline, shape)
    if x.axis is None:
        return ShardedTensor([manipulation.reshaped(site, part, wanted, copy) for part in x._shards], None)
    if cut := _recut(x.shape, x.axis, x._split, wanted):
        axis, lengths = cut
        shapes = [resized(wanted, axis, length) for length in lengths]
        pairs = zip(x._shards, shapes, strict=True)
        return ShardedTensor([manipulation.reshaped(site, *pair, copy) for pair in pairs], axis)
    workers = range(len(x._driver.lanes))
    helps = (at for at in range(x.ndim) if _recut(x.shape, at, Split.even(x.shape[at], workers), wanted))
    raise misfit(op, x, f"its shards would not be slices of shape {wanted}", f"{next(helps, None)}")


def _recut(shape: Shape, own: int, split: Split, wanted: Shape) -> tuple[int, list[int]] | None:
    """The axis of the wanted shape of which these shards are slices, and their lengths on it."""
    outer, inner = math.prod(shape[:own]), math.prod(shape[own + 1 :])
    # Backwards, so that a new axis of size 1 in front does not become the split one.
    for axis in reversed(range(len(wanted))):
        step = math.prod(wanted[axis + 1 :])
        if math.prod(wanted[:axis]) == outer and step and not any(at * inner % step for at in split.bounds):
            lengths = [(stop - start) * inner // step for start, stop in split.spans]
            if sum(lengths) == wanted[axis]:
                return axis, lengths
    return None


def _require_tensors(op: str, arrays: Sequence[Any]) -> None:
    for at, each in enumerate(arrays):
        if not isinstance(each, ShardedTensor):
            checks.tensor(op, f"arrays[{at}]", each)


@undivided
def concat(site: str, arrays: Sequence[Any], axis: Any = 0) -> ShardedTensor:
    op = op_of(site)
    _require_tensors(op, arrays)
    if axis is None:
        arrays, axis = [manipulation.reshape(each, -1) for each in arrays], 0
    axis, shape, dtype = manipulation.joined(op, arrays, axis)
    lead = next(filter(is_split, arrays), None)
    split = None if lead is None else lead.axis
    if lead is None or split != axis:
        rows = line_up(site, [(each, split) for each in arrays])
        return ShardedTensor([manipulation.concatenated(site, row, axis) for row in rows], split)

    driver = lead._driver
    out = placing.blank(driver, site, dtype, shape, axis, Split.even(shape[axis], lead._split.workers))
    moves, start = [], 0
    for each in arrays:
        source = each.astype(dtype, copy=False)
        source = ShardedTensor([source], None) if isinstance(source, DenseTensor) else source
        moves += placing.moves(out[along(axis, start, start + each.shape[axis])], source)
        start += each.shape[axis]
    if moves:
        collectives.exchange(driver, site, moves, (), filled=out._shards)
    return out


def stack(site: str, arrays: Sequence[Any], axis: Any = 0) -> ShardedTensor:
    op = op_of(site)
    _require_tensors(op, arrays)
    manipulation.require_stackable(op, arrays)
    axis = checks.integer(op, "axis", axis)
    return concat(site, [manipulation.expand_dims(each, axis) for each in arrays], axis)


@undivided
def _ordered(site: str, x: ShardedTensor, function: Any, axis: Any, options: Any) -> ShardedTensor:
    op = op_of(site)
    if x.axis is not None and x.axis in axes_of(op, axis, x.shape):
        other = None if axis is None else next((at for at in range(x.ndim) if at != x.axis), None)
        raise misfit(op, x, "each line that is sorted must be on one worker", f"{other}")
    return ShardedTensor([function(part, axis, **options) for part in x._shards], x.axis)


def sort(site: str, x: ShardedTensor, axis: Any = -1, **options: Any) -> ShardedTensor:
    return _ordered(site, x, ordering.sort, axis, options)


def argsort(site: str, x: ShardedTensor, axis: Any = -1, **options: Any) -> ShardedTensor:
    order = _ordered(site, x, ordering.argsort, axis, options)
    return order if options.get("stable", True) else agreed(site, order)


@undivided
def cumulative_sum(
    site: str, x: ShardedTensor, axis: Any = None, *, dtype: Any = None, include_initial: bool = False
) -> ShardedTensor:
    op = op_of(site)
    ordering.require_axis(op, x.shape, axis)
    if x.axis is None or (axis is not None and axis_of(op, axis, x.shape) != x.axis):
        sums = ShardedTensor(
            [ordering.accumulated(site, part, axis, dtype, include_initial) for part in x._shards], x.axis
        )
        return agreed(site, sums, unordered=True) if sums.dtype.name in FLOATS else sums
    axis, name = (
        x.axis,
        reductions.result_dtype("sum", x.dtype.name) if dtype is None else checks.dtype(op, dtype),
    )
    carries = [None, *_carries(site, x, axis, name)]
    parts = [
        ordering.accumulated(site, part, axis, name, include_initial and carry is None, carry)
        for part, carry in zip(x._shards, carries, strict=True)
    ]
    return ShardedTensor(parts, axis)


def _carries(site: str, x: ShardedTensor, axis: int, dtype: str) -> list[DenseTensor]:
    """For each shard but the first, the running sum that one worker would have reached at its start."""
    wide = library.accumulator(dtype)
    wide = "float64" if wide in FLOATS else wide

    def sums_before(parts: Sequence[DenseTensor]) -> list[DenseTensor]:
        sums = [partial(site, "sum", part, (axis,), True, dtype, wide) for part in parts]
        last = x._shards[-1]
        sums.append(memory.create(x._driver, site, None, resized(last.shape, axis, 0), wide, last.worker))
        copies = everywhere(site, ShardedTensor(sums, axis))._shards
        return [copies[at][along(axis, 0, at)].sum(axis, wide, keepdims=True) for at in range(1, len(copies))]

    if len(x._shards) == 1:
        return []
    carries = sums_before(x._shards[:-1])
    if dtype != "float64":
        return carries
    # A shard's own sum may overflow although no running sum does.
    scaled = sums_before([part.astype(dtype, copy=False) * _SMALL for part in x._shards[:-1]])
    return [
        fn.where(fn.isfinite(carry), carry, spare / _SMALL)
        for carry, spare in zip(carries, scaled, strict=True)
    ]
