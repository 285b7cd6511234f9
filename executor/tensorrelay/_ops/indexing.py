"""`x[key]`, `x[key] = value`, and the functions that read, write and count through integer arrays.

An index on the host is checked at the call. One in a tensor is checked by its op, before that writes,
unless the driver knows from how it was made that it is in range.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay._ir import intervals, layouts, views
from tensorrelay._ir.errors import OutOfRange, Unsupported
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import here, op_of
from tensorrelay._ops import (
    assignment,
    blocking,
    checks,
    elementwise,
    keys,
    manipulation,
    masks,
    promotion,
    reductions,
    transfer,
)
from tensorrelay._ops.bind import bind
from tensorrelay._ops.elementwise import in_dtype
from tensorrelay._ops.gathers import Bincount, Gather, Scatter, TakeAlong
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.keys import Index, Selection
from tensorrelay._passes.buffers import ReadOnly
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, resized


def getitem(x: Tensor, key: Any) -> Tensor:
    """A view; or with an integer for every axis, the element's value; or with arrays, a copy."""
    spec = views.sliced(x._spec, key)
    if spec is None and keys.is_advanced(key):
        if (basic := keys.with_integers(x, key)) is not None:
            return getitem(x, basic)
        site = here("indexing")
        chosen = keys.selection(site, x._spec, key)
        if chosen.mask is not None:
            return masks.compress(site, x._view("indexing", chosen.spec), chosen.mask, chosen.axis)
        copy = _gather(site, x, chosen)
        copy._buffer.is_reordered |= chosen.axis > 0  # NumPy puts the picks outermost in memory.
        if not (copy.shape or keys.has_ellipsis(key)):
            copy._buffer.read_only = ReadOnly.ELEMENT
        return copy
    view = x._view("indexing", spec or views.indexed(x._spec, key))
    return view if view._spec.shape or keys.has_ellipsis(key) else elementwise.element(here("indexing"), view)


def setitem(site: str, x: Tensor, key: Any, value: Any) -> None:
    op, spec = op_of(site), views.sliced(x._spec, key)
    if spec is not None or not keys.is_advanced(key):
        if type(value) is list or type(value) is tuple:
            value = manipulation.tensor_or_host(op, value, x._spec.dtype)
        assignment.assign(site, x._view(op, spec or views.indexed(x._spec, key)), value)
        return
    chosen = keys.selection(site, x._spec, key)
    layouts.require_writable(op, "the target", chosen.spec.view)
    if chosen.mask is None:
        _scatter(site, "scatter", x, chosen, _values(site, x, value))
    else:
        _set_masked(site, x, chosen, chosen.mask, _values(site, x, value))


def take(x: Any, indices: Any, /, axis: int | None = None) -> Any:
    """The elements at these indices along an axis, or with `axis=None` of the flattened tensor."""
    site, x = here("take"), checks.tensor("take", "x", x)
    if axis is None:
        return _take_flat(site, x, keys.index_of("take", indices))
    return _gather(site, x, _along("take", x, indices, axis))


def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1) -> Any:
    """From each line of `x` along an axis, the elements that the same line of `indices` names."""
    op = "take_along_axis"
    site, x = here(op), checks.tensor(op, "x", x)
    index = keys.index_of(op, indices)
    if axis is None:
        if index.ndim == 1 and _is_interleaved(x):
            return _take_flat(site, x, index)
        x, axis = manipulation.flattened(site, x), 0
    axis, placement = checks.axis(op, axis, x.shape), x._spec.placement
    if index.ndim != x.ndim:
        raise UsageError(f"{op}: x is {x.shape} and indices is {index.shape}; they must have as many axes")
    shape = layouts.broadcast_shapes(op, [resized(x.shape, axis, 1), index.shape])
    layouts.require_sane(op, shape, x._spec.dtype)
    if placement.axis == axis and len(placement.workers) > 1:
        grid: list[Index] = [*np.indices(resized(x.shape, axis, 1), sparse=True)]
        grid[axis] = index
        return _gather(site, x, Selection(x._spec, 0, grid, range(x.ndim)))
    if isinstance(index, Tensor):
        tensor, label = index, axis
        return x._stream.atomically(
            x._spec.layouts,
            lambda: bind(site, TakeAlong(label, _label(tensor, x.shape[label], label)), x, tensor).result,
        )
    _require_in_range(op, index, x.shape[axis], axis, shape)
    beside = placement.along(None) if placement.axis == axis else placement
    return bind(site, TakeAlong(axis), x, transfer.beside(x._stream, site, index, beside, x.shape)).result


def scatter_add(x: Any, indices: Any, values: Any, /, axis: int = 0) -> Any:
    """Adds `values` into `x` at these indices along an axis, once for each duplicate. It returns `x`."""
    op = "scatter_add"
    site, dtype = here(op), checks.tensor(op, "x", x)._spec.dtype
    chosen, sums = _along(op, x, indices, axis), dtype.accumulator
    layouts.require_writable(op, "x", x._spec.view)
    given = checks.dtype(op, (values if isinstance(values, Tensor) else checks.host_array(op, values)).dtype)
    if (given.is_float and not dtype.is_inexact) or (given.is_complex and not dtype.is_complex):
        raise UsageError(f"{op}: x is {dtype} and cannot take {given} values. Cast them with astype")
    # The back ends widen float32 as they add, which saves a copy of twice its size.
    if not (isinstance(values, Tensor) and (given, dtype) == ("float32", "float64")):
        values = _values(site, x, values)
        values = in_dtype(site, values, sums) if isinstance(values, Tensor) else values.astype(sums.numpy)

    def add() -> None:
        wide = in_dtype(site, x, sums)
        _scatter(site, op, wide, chosen._replace(spec=wide._spec), values)
        if wide is not x:
            assignment.assign(site, x, wide)

    x._stream.atomically(x._spec.layouts, add)
    return x


def bincount(x: Any, /, weights: Any = None, minlength: int | None = None) -> Any:
    """How often each of 0 to `minlength` - 1 occurs, as int64, or the float64 sum of its weights.

    With no `minlength` it waits for the largest value, and counts up to that.
    """
    op = "bincount"
    site, spec = here(op), checks.tensor(op, "x", x)._spec
    _require_labels(op, x)
    bins = bins_for(site, x) if minlength is None else checks.integer(op, "minlength", minlength)
    layouts.require_sane(op, (bins,), "int64")
    if weights is None:
        return bind(site, Bincount(bins), x).result
    weights = weights if isinstance(weights, Tensor) else checks.host_array(op, weights)
    promotion.require_real(op, checks.dtype(op, weights.dtype))
    if weights.shape != x.shape:
        raise UsageError(f"{op}: x is {x.shape} and weights is {weights.shape}; they must agree")
    if not isinstance(weights, Tensor):
        weights = transfer.uploaded(x._stream, site, weights, spec.placement)
    if weights._spec.dtype.is_foreign:
        weights = in_dtype(site, weights, "float32")
    return bind(site, Bincount(bins), x, weights).result


def _require_labels(op: str, x: Tensor) -> None:
    if x.ndim != 1 or x._spec.dtype.is_inexact:
        error = Unsupported if x._spec.dtype.is_inexact else UsageError
        raise error(f"{op}: x must be a vector of integers, got {x._spec.dtype} {x.shape}")


def bins_for(site: str, x: Tensor) -> int:
    """One more than the largest of some integers. It blocks."""
    _require_labels(op_of(site), x)
    if not x.size:
        return 0
    ends = manipulation.stack([reductions.reduce(site, name, x, None, False) for name in ("min", "max")])
    least, greatest = blocking.read(site, ends).tolist()
    if least < 0:
        raise UsageError(f"{op_of(site)}: the value {least} has no bin, as it is negative")
    return int(greatest) + 1


def _along(op: str, x: Tensor, indices: Any, axis: Any) -> Selection:
    axis = checks.axis(op, axis, x.shape)
    return Selection(x._spec, axis, [keys.index_of(op, indices)], [axis])


def _is_interleaved(x: Tensor) -> bool:
    """Whether its shards alternate in C order, so that flattening it would move it."""
    placement = x._spec.placement
    return len(placement.workers) > 1 and x.size > 0 and math.prod(x.shape[: placement.axis or 0]) > 1


def _take_flat(site: str, x: Tensor, index: Index) -> Tensor:
    """Where flattening would move the tensor, it takes an index for each axis, if those are smaller."""
    op = op_of(site)
    if not _is_interleaved(x) or 8 * (x.ndim + 1) * index.size > x._spec.nbytes:
        x = manipulation.flattened(site, x)
        return _gather(site, x, _along(op, x, index, 0))
    indices: list[Index] = []
    if isinstance(index, Tensor):
        # A gather from one repeated zero checks the flat indices, and so fails as one from a dense `x` does.
        zero = transfer.uploaded(x._stream, site, np.zeros((), np.int64), index._spec.placement.along(None))
        zeros = manipulation.broadcast_to(zero, x.size)
        checked = _gather(site, zeros, _along(op, zeros, index, 0))
        flat = elementwise.apply(site, "add", checked, in_dtype(site, index, "int64"))
        for axis, extent in enumerate(x.shape):
            count = elementwise.apply(site, "floor_divide", flat, math.prod(x.shape[axis + 1 :]))
            indices.append(elementwise.apply(site, "remainder", count, extent))
    else:
        _require_in_range(op, index, x.size, 0, index.shape)
        indices += map(np.asarray, np.unravel_index(index.astype(np.int64) % x.size, x.shape))
    return _gather(site, x, Selection(x._spec, 0, indices, range(x.ndim)))


def _values(site: str, x: Tensor, value: Any) -> Index:
    """A tensor or a host array, in the dtype of `x`."""
    if value is None:
        raise UsageError(f"{op_of(site)}: takes a tensor, a number or a host array, got None")
    given = manipulation.tensor_or_host(op_of(site), value, x._spec.dtype)
    return in_dtype(site, given, x._spec.dtype) if isinstance(given, Tensor) else given


def _gather(site: str, x: Tensor, chosen: Selection) -> Tensor:
    op, picks = op_of(site), chosen.picks(op_of(site))
    layouts.require_sane(op, (*chosen.outer, *picks, *chosen.inner), x._spec.dtype)
    _check_on_host(op, chosen, picks)
    placement = _by_owner(chosen, picks)
    if is_own := placement is not None:
        chosen = _within_shards(chosen, placement)
    indices = _uploaded(site, x, chosen, picks, placement or _home(chosen, picks))
    table = x._view(op, chosen.spec)
    return x._stream.atomically(
        table._spec.layouts,
        lambda: bind(site, Gather(chosen.axis, _labels(chosen), picks, is_own), table, *indices).result,
    )


def _scatter(site: str, function: str, x: Tensor, chosen: Selection, given: Index) -> None:
    op, picks = op_of(site), chosen.picks(op_of(site))
    shape = (*chosen.outer, *picks, *chosen.inner)
    layouts.require_sane(op, shape, x._spec.dtype)
    values = assignment.without_spare_axes(op, given, len(shape))
    if not layouts.broadcasts(values.shape, shape):
        raise UsageError(
            f"{op}: the indices select {shape}, and the values {given.shape} do not broadcast to that"
        )
    _check_on_host(op, chosen, picks)
    chosen, values = _grouped(chosen, picks, values)
    placement = _by_owner(chosen, picks) or _home(chosen, picks, values)
    indices = _uploaded(site, x, chosen, picks, placement)
    if not isinstance(values, Tensor):
        values = transfer.beside(x._stream, site, values, placement, shape)
    target = x._view(op, chosen.spec)
    operands = values, *indices

    def write() -> None:
        scatter = Scatter(chosen.axis, _labels(chosen), picks, function)
        bind(site, scatter, *operands, out=(target,), stream=x._stream)

    x._stream.atomically(target._spec.layouts, write)


def _set_masked(site: str, x: Tensor, chosen: Selection, mask: Tensor, given: Index) -> None:
    op, shape = op_of(site), (*chosen.outer, 1, *chosen.inner)
    values = assignment.without_spare_axes(op, given, len(shape))
    if not layouts.broadcasts(values.shape, shape):
        masks.expand(site, x._view(op, chosen.spec), mask, chosen.axis, values)
        return
    # One value serves all that the mask selects, so nothing has to be counted.
    if values.ndim > len(chosen.inner):
        key = (..., 0, *[None] * mask.ndim, *[views.ALL] * len(chosen.inner))
        values = manipulation.view(op, values, key) if isinstance(values, Tensor) else values[key]
    if chosen.inner:
        mask = manipulation.view(op, mask, (..., *[None] * len(chosen.inner)))
    target = x._view(op, chosen.spec)
    assignment.update(site, "where", target, mask, values, target)


def _labels(chosen: Selection) -> tuple[int | None, ...]:
    """Those of the indices that the workers have yet to check. No write may come between this and the op."""
    return (*map(_label, chosen.indices, chosen.spec.shape[chosen.axis :], chosen.labels),)


def _label(index: Index, size: int, label: int) -> int | None:
    if not isinstance(index, Tensor):
        return None
    bounds = index._buffer.bounds(index._spec.dtype, index._stream.capture())
    return None if intervals.within(bounds, (-size, size - 1)) else label


# Indices on the host


def _require_in_range(op: str, index: NDArray[Any], size: int, label: int, picks: Shape) -> None:
    for value in (int(index.min()), int(index.max())) if all(picks) else ():
        if not -size <= value < size:
            raise OutOfRange(f"{op}: index {value} is out of range for axis {label} of size {size}")


def _check_on_host(op: str, chosen: Selection, picks: Shape) -> None:
    for index, label, size in zip(
        chosen.indices, chosen.labels, chosen.spec.shape[chosen.axis :], strict=False
    ):
        if isinstance(index, np.ndarray):
            _require_in_range(op, index, size, label, picks)


def _split_index(chosen: Selection) -> int | None:
    """The position of the index into a split axis."""
    split = chosen.spec.placement.axis
    return (
        split - chosen.axis if split is not None and 0 <= split - chosen.axis < len(chosen.indices) else None
    )


def _shards_of(chosen: Selection, picks: Shape) -> NDArray[Any] | None:
    """For a vector of picks on the host, the position of each one's shard."""
    at, bounds = _split_index(chosen), chosen.spec.placement.bounds
    if at is None or len(picks) != 1 or not all(isinstance(index, np.ndarray) for index in chosen.indices):
        return None
    index = np.broadcast_to(np.asarray(chosen.indices[at], np.int64), picks) % max(bounds[-1], 1)
    return np.searchsorted(bounds[1:], index, "right").astype(np.min_scalar_type(len(bounds)))


def _grouped(chosen: Selection, picks: Shape, values: Index) -> tuple[Selection, Index]:
    """A scatter's picks in the order of their shards, if the driver can put the values in that order too."""
    at = values.ndim - len(chosen.inner) - 1
    varies = at >= 0 and values.shape[at] != 1
    shards = None if varies and isinstance(values, Tensor) else _shards_of(chosen, picks)
    if shards is None or (shards[1:] >= shards[:-1]).all():
        return chosen, values
    order = np.argsort(shards, stable=True)  # The last duplicate stays the last.
    indices = [np.broadcast_to(np.asarray(index), picks)[order] for index in chosen.indices]
    return chosen._replace(indices=indices), np.asarray(values).take(order, at) if varies else values


def _by_owner(chosen: Selection, picks: Shape) -> Placement | None:
    """For picks that go through the shards in order, as a mask's do: the placement in which no row moves."""
    shards, spec = _shards_of(chosen, picks), chosen.spec
    if shards is None or (shards[1:] < shards[:-1]).any():
        return None
    size, counts = spec.placement.bounds[-1], np.bincount(shards, minlength=len(spec.layouts))
    # Picks that repeat could pile up on one worker.
    others = np.prod(spec.shape[chosen.axis : chosen.axis + len(chosen.indices)], dtype=float) / max(size, 1)
    if (counts > np.array(spec.placement.lengths) * others).any():
        return None
    return Placement.split(spec.placement.workers, chosen.axis, counts.tolist())


def _within_shards(chosen: Selection, placement: Placement | None) -> Selection:
    at, bounds = _split_index(chosen), chosen.spec.placement.bounds
    assert at is not None
    assert placement is not None
    indices = [*chosen.indices]
    indices[at] = np.asarray(indices[at], np.int64) % max(bounds[-1], 1) - np.repeat(
        bounds[:-1], placement.lengths
    )
    return chosen._replace(indices=indices)


def _home(chosen: Selection, picks: Shape, *values: Index) -> Placement:
    """The placement of the selection beside which host operands are uploaded."""
    table, last = chosen.spec.placement, chosen.axis + len(picks)
    if table.axis is not None and _split_index(chosen) is None:
        return table.along(table.axis + (len(picks) - len(chosen.labels)) * (table.axis > chosen.axis))
    ends: Sequence[tuple[Index, int]] = [(each, last + len(chosen.inner)) for each in values]
    for each, end in (*((index, last) for index in chosen.indices), *ends):
        if isinstance(each, Tensor) and (axis := each._spec.placement.axis) is not None:
            at = end - each.ndim + axis
            if chosen.axis <= at < last and each.shape[axis] == picks[at - chosen.axis]:
                return each._spec.placement.along(at)
    return table if table.axis is None else Gather(chosen.axis, (), picks).even(table.workers)


def _uploaded(site: str, x: Tensor, chosen: Selection, picks: Shape, placement: Placement) -> list[Tensor]:
    at = -1 if placement.axis is None else placement.axis - chosen.axis
    placement = placement.along(at if 0 <= at < len(picks) else None)
    return [
        index if isinstance(index, Tensor) else transfer.beside(x._stream, site, index, placement, picks)
        for index in chosen.indices
    ]
