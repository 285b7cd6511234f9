"""`x[key]` on a sharded tensor: views, and the keys with an array in them."""

from collections.abc import Callable
from functools import partial
from types import EllipsisType
from typing import Any

import numpy as np

from tensorrelay._arrays import elementwise, indexing, keys
from tensorrelay._arrays import functions as fn
from tensorrelay._core import views
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor, has_ellipsis, is_advanced
from tensorrelay._ops import checks
from tensorrelay._sharded.align import is_split, line_up, overwriting, require_equal, undivided
from tensorrelay._sharded.indexing import index_of, scatter
from tensorrelay._sharded.split import misfit
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.errors import UsageError

_ALL = slice(None)


def viewed(x: ShardedTensor, view: Callable[[DenseTensor], DenseTensor], axis: int | None) -> ShardedTensor:
    """A view that leaves the split axis whole, and has it at `axis`."""
    margins = x._margins and x._margins._replace(wide=tuple(map(view, x._margins.wide)))
    return ShardedTensor([*map(view, x._shards)], axis, margins, x._slack)


def _spelt_out(key: Any, rank: int) -> list[Any]:
    """With an item for every axis, and no ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [_ALL] * (rank - sum(map(keys.width_of, items)))
    return items


def _basic(x: ShardedTensor, key: Any) -> Any:
    """Always a view."""
    if not has_ellipsis(key):
        key = (*key, ...) if isinstance(key, tuple) else (key, ...)
    if x.axis is None:
        return ShardedTensor([part[key] for part in x._shards], None)
    views.indexed(x._outline, key)  # It raises for a bad key.
    items = _spelt_out(key, x.ndim)
    at = [at for at, item in enumerate(items) if item is not None][x.axis]
    before, behind, picked = items[:at], items[at + 1 :], range(x.shape[x.axis])[items[at]]
    if isinstance(picked, int):
        part, start = next(
            (part, span[0]) for part, span in zip(x._shards, x._split.spans, strict=True) if picked < span[1]
        )
        return part[(*before, picked - start, *behind, ...)]

    parts = [
        part[(*before, _within(picked, *span), *behind)]
        for part, span in zip(x._shards, x._split.spans, strict=True)
    ]
    margins = None
    if x._margins is not None and picked.step == 1:
        wide = tuple(each[(*before, _ALL, *behind)] for each in x._margins.wide)
        margins = x._margins._replace(wide=wide, start=x._margins.start + picked.start)
    axis = sum(item is None or isinstance(item, slice) for item in before)
    return ShardedTensor(parts if picked.step > 0 else parts[::-1], axis, margins, x._slack)


def _within(picked: range, start: int, stop: int) -> slice:
    """The picked positions that a shard has, counted from its start."""
    if picked.step < 0:
        own = range(stop - start)[_within(picked[::-1], start, stop)][::-1]
        return slice(own[0], own[-1] - 1 if own[-1] else None, own.step) if own else slice(0, 0)
    first = picked.start - start
    return slice(
        first if first >= 0 else first % picked.step, max(min(picked.stop, stop) - start, 0), picked.step
    )


def _one_array(site: str, x: ShardedTensor, key: Any) -> tuple[Any, Any, int]:
    """A key with one array in it, as the view that the rest gives, the array, and its axis in that view."""
    op = op_of(site)
    given = [
        index_of(op, item, masks=True) if is_advanced((item,)) else item
        for item in (key if isinstance(key, tuple) else (key,))
    ]
    arrays = [item for item in given if is_advanced((item,))]
    # NumPy moves the array's axes to the front if anything, even an empty `...`, parts it from an integer.
    picks = [at for at, item in enumerate(given) if not isinstance(item, slice | EllipsisType | None)]
    if len(arrays) > 1 or picks[-1] - picks[0] >= len(picks):
        split = next(filter(is_split, [x, *arrays]))
        problem = "a key on a split tensor takes one array, next to any integers; see tr.take_along_axis"
        raise misfit(op, split, problem, "None")
    (index,), items = arrays, _spelt_out(tuple(given), x.ndim)
    at, width = next(at for at, item in enumerate(items) if item is index), keys.width_of(index)
    view = _basic(x, (*items[:at], *[_ALL] * width, *items[at + 1 :]))
    axis = sum(item is None or isinstance(item, slice) for item in items[:at])
    if index.dtype == bool and (covered := view.shape[axis : axis + width]) != index.shape:
        raise views.OutOfRange(f"{op}: the mask is {index.shape}, but the axes that it covers are {covered}")
    if isinstance(view, DenseTensor) and isinstance(index, ShardedTensor):
        index = elementwise.beside(site, view, index)
    return view, index, axis


def _is_local(x: ShardedTensor, key: Any) -> bool:
    return not any(map(is_split, [x, *(key if isinstance(key, tuple) else (key,))]))


def _replicas(site: str, x: ShardedTensor, key: Any, value: Any = None) -> list[tuple[Any, ...]]:
    items = key if isinstance(key, tuple) else (key,)
    return line_up(site, [(each, None) for each in (x, value, *items)], x)


@partial(undivided, unread=0)
def getitem(site: str, x: ShardedTensor, key: Any) -> Any:
    if not is_advanced(key):
        view = _basic(x, key)
        if view.shape or has_ellipsis(key):
            return view
        if isinstance(view, DenseTensor):
            return elementwise.element(site, view)
        require_equal(site, x)
        return ShardedTensor([elementwise.element(site, part) for part in view._shards], None)
    require_equal(site, x)
    if _is_local(x, key):
        return ShardedTensor([part[tuple(items)] for part, _, *items in _replicas(site, x, key)], None)
    view, index, axis = _one_array(site, x, key)
    if index.dtype != bool:
        taken = indexing.take(view, index, axis)
        for part in taken._shards if isinstance(taken, ShardedTensor) else (taken,):
            part._buffer.is_element = not (taken.shape or has_ellipsis(key))
        return taken
    if not isinstance(index, np.ndarray):
        raise keys.unknown_shape(op_of(site))
    if index.ndim > 1:
        raise misfit(op_of(site), x, "a mask that selects from a split tensor must be a vector", "None")
    return indexing.take(view, np.flatnonzero(index), axis)


@overwriting
def setitem(site: str, x: ShardedTensor, key: Any, value: Any) -> None:
    if not is_advanced(key):
        view = _basic(x, key)
        elementwise.assign(site, view, _brought(view, value))
    elif _is_local(x, key):
        for part, given, *items in _replicas(site, x, key, value):
            part[tuple(items)] = given
    else:
        view, index, axis = _one_array(site, x, key)
        if isinstance(view, DenseTensor):
            view[(*[_ALL] * axis, index)] = _brought(view, value)
        elif index.dtype == bool:
            _set_masked(site, x, view, index, value, axis)
        else:
            scatter(site, view, index, value, axis, adds=False)


def _brought(view: Any, value: Any) -> Any:
    """In `x[0] = x[-1]`, whether the rows share a worker depends on the number of workers."""
    apart = isinstance(view, DenseTensor) and isinstance(value, DenseTensor) and value.worker != view.worker
    return value.to(view.worker) if apart and value._buffer.driver is view._buffer.driver else value


def _set_masked(site: str, x: ShardedTensor, view: ShardedTensor, mask: Any, value: Any, axis: int) -> None:
    op, inner = op_of(site), view.shape[axis + mask.ndim :]
    if value is None:
        raise UsageError(f"{op}: takes a tensor, a number or a host array, got None")
    if not isinstance(value, ShardedTensor | DenseTensor):
        value = checks.host_array(op, value, view.dtype.name)
    if checks.broadcasts(value.shape, (*view.shape[:axis], 1, *inner)):
        if is_split(mask) and not is_split(x):
            raise misfit(op, mask, "every copy of the target needs all of it", "None")
        if value.ndim > len(inner):
            value = value[(..., *[None] * (mask.ndim - 1), *[_ALL] * len(inner))]
        chosen = fn.where(mask[(..., *[None] * len(inner))], value.astype(view.dtype), view)
        elementwise.assign(site, view, chosen)
    elif isinstance(mask, np.ndarray) and mask.ndim == 1:
        scatter(site, view, np.flatnonzero(mask), value, axis, adds=False)
    else:
        raise UsageError(
            f"{op}: all that a mask selects of a split tensor must get one value, got {value.shape}. "
            "Assign tr.where(mask, values, x) to x[...] instead"
        )
