"""The specs of views, for any placement. `layouts.py` does the same for one worker's part."""

import functools
import math
from typing import Any

import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ir.placement import Kind, Placement, whole
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.windows import Window, window
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape, resized

ALL = slice(None)
_BOUNDS = frozenset((int, type(None)))
_INTEGERS = (int, np.integer)


def sliced(spec: Spec, key: Any) -> Spec | None:
    """`indexed`, remembered for a loop's sake, or None unless the key is made of integers and slices."""
    spelt: list[Any] = []
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            item = start, stop, step = item.start, item.stop, item.step
            if type(start) not in _BOUNDS or type(stop) not in _BOUNDS or type(step) not in _BOUNDS:
                if not all(each is None or isinstance(each, _INTEGERS) for each in item):
                    return None
                item = tuple(each if each is None else int(each) for each in item)
        elif type(item) not in _BOUNDS and item is not ...:
            if not isinstance(item, np.integer):
                return None
            item = int(item)
        spelt.append(item)
    return _visited(spec, *spelt)


@functools.lru_cache(CACHED)
def _visited(spec: Spec, *spelt: Any) -> Spec:
    if isinstance(spec, Window):
        return spec.then(_visited(spec.kin, *spelt))
    return window(spec, spelt, _sliced, _visited.cache_clear) or _sliced(spec, *spelt)


@functools.lru_cache(CACHED)
def _sliced(spec: Spec, *spelt: Any) -> Spec:
    return indexed(spec, tuple(slice(*item) if type(item) is tuple else item for item in spelt))


def indexed(spec: Spec, key: Any) -> Spec:
    """NumPy's basic indexing. An integer on a split axis leaves a dense view on the worker that has it."""
    placement, view = spec.placement, layouts.indexed(spec.view, key)
    if placement.axis is None:
        parts = (view if each is spec.view else layouts.indexed(each, key) for each in spec.layouts.values())
        return Spec.of(placement, parts)
    items = layouts.spelt_out(spec.shape, key)
    at = [at for at, item in enumerate(items) if item is not None][placement.axis]
    before, behind, picked = items[:at], items[at + 1 :], range(spec.shape[placement.axis])[items[at]]
    if isinstance(picked, int):
        worker, start = next(
            (worker, span[0]) for worker, span in placement.spans.items() if picked < span[1]
        )
        row = layouts.indexed(spec.layouts[worker], (*before, picked - start, *behind))
        return Spec.of(Placement.on(worker, Kind.FLOATING), (row,))
    shards = {
        worker: layouts.indexed(spec.layouts[worker], (*before, _within(picked, *span), *behind))
        for worker, span in [*placement.spans.items()][:: 1 if picked.step > 0 else -1]
    }
    axis = sum(item is None or isinstance(item, slice) for item in before)
    lengths = [shard.shape[axis] for shard in shards.values()]
    return Spec.of(Placement.split(shards, axis, lengths), shards.values(), view)


def _within(picked: range, start: int, stop: int) -> slice:
    """The picked positions that a shard has, counted from its start."""
    if picked.step < 0:
        own = range(stop - start)[_within(picked[::-1], start, stop)][::-1]
        return slice(own[0], own[-1] - 1 if own[-1] else None, own.step) if own else slice(0, 0)
    first = picked.start - start
    return slice(
        first if first >= 0 else first % picked.step, max(min(picked.stop, stop) - start, 0), picked.step
    )


def along(spec: Spec, axis: int, start: int, stop: int) -> Spec:
    return _sliced(spec, *[(None, None, None)] * axis, (start, stop, None))


@functools.lru_cache(CACHED)
def permuted(spec: Spec, order: Shape) -> Spec:
    if isinstance(spec, Window):
        return spec.then(permuted(spec.kin, order))
    axis = spec.placement.axis
    return spec.mapped(lambda layout: layout.permute(order), None if axis is None else order.index(axis))


@functools.lru_cache(CACHED)
def broadcast(spec: Spec, shape: Shape) -> Spec:
    """At a shape that the spec's broadcasts to."""
    placement = spec.placement
    if placement.axis is None:
        return spec.mapped(lambda layout: layout.broadcast_to(shape))
    axis = placement.axis + len(shape) - len(spec.shape)
    if shape[axis] != spec.shape[placement.axis]:  # The split axis has one position, which now repeats.
        return broadcast(indexed(spec, (*[ALL] * placement.axis, 0, None)), shape)
    pairs = zip(spec.layouts.values(), placement.lengths, strict=True)
    parts = (layout.broadcast_to(resized(shape, axis, length)) for layout, length in pairs)
    return Spec.of(placement.along(axis), parts, spec.view.broadcast_to(shape))


@functools.lru_cache(CACHED)
def diagonal(spec: Spec) -> Spec:
    """Of the last two axes, which have one size. Each worker has the part that crosses its own shard."""
    if isinstance(spec, Window):
        return spec.then(diagonal(spec.kin))

    def crossed(layout: Layout) -> Layout:
        *outer, down, across = layout.strides
        return layout._replace(shape=layout.shape[:-1], strides=(*outer, down + across))

    placement, last = spec.placement, len(spec.shape) - 2
    if placement.axis is None or placement.axis < last:
        return spec.mapped(crossed, placement.axis)
    squares = []
    for worker, (start, stop) in placement.spans.items():
        box = [*whole(spec.shape[:last]), (start, stop), (start, stop)]
        box[placement.axis] = 0, stop - start
        squares.append(spec.layouts[worker].cut(tuple(box)))
    return Spec.of(placement.along(last), map(crossed, squares), crossed(spec.view))


def slid(layout: Layout, axes: Shape, widths: Shape) -> Layout:
    """With a new last axis for each width, which runs through a sliding window along that axis."""
    shape = [*layout.shape]
    for axis, width in zip(axes, widths, strict=True):
        shape[axis] = max(shape[axis] - width + 1, 0)
    strides = (*layout.strides, *(layout.strides[axis] for axis in axes))
    return layout._replace(shape=(*shape, *widths), strides=strides)


@functools.lru_cache(CACHED)
def sliding(spec: Spec, axes: Shape, widths: Shape) -> Spec:
    """No window may span two workers."""
    if isinstance(spec, Window):
        return spec.then(sliding(spec.kin, axes, widths))
    return spec.mapped(lambda layout: slid(layout, axes, widths), spec.placement.axis)


@functools.lru_cache(CACHED)
def reshaped(op: str, spec: Spec, shape: Shape) -> Spec | None:
    """Raises where even one worker would need a copy. Gives None where only the placement is in the way."""
    if isinstance(spec, Window):
        return (kin := reshaped(op, spec.kin, shape)) and spec.then(kin)
    view, placement = layouts.reshaped(op, spec.view, shape), spec.placement
    shapes = [shape] * len(spec.layouts)
    if placement.axis is not None:
        if (cut := _recut(spec.shape, placement, shape)) is None:
            return reshaped(op, indexed(spec, (0,) * len(spec.shape)), shape) if spec.size == 1 else None
        placement = Placement.split(placement.workers, *cut)
        shapes = [resized(shape, cut[0], length) for length in cut[1]]
    try:
        pairs = zip(spec.layouts.values(), shapes, strict=True)
        return Spec.of(placement, [layouts.reshaped(op, *pair) for pair in pairs], view)
    except UsageError:  # Only parts that the user has joined have strides unlike the whole's.
        return None


def _recut(shape: Shape, placement: Placement, wanted: Shape) -> tuple[int, list[int]] | None:
    """The axis of the wanted shape of which these shards are slices, and their lengths on it."""
    assert placement.axis is not None
    outer, inner = math.prod(shape[: placement.axis]), math.prod(shape[placement.axis + 1 :])
    # Backwards, so that a new axis of size 1 in front does not become the split one.
    for axis in reversed(range(len(wanted))):
        step = math.prod(wanted[axis + 1 :])
        if (
            math.prod(wanted[:axis]) == outer
            and step
            and not any(at * inner % step for at in placement.bounds)
        ):
            lengths = [length * inner // step for length in placement.lengths]
            if sum(lengths) == wanted[axis]:
                return axis, lengths
    return None
