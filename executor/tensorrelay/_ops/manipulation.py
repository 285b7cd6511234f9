"""Views at other shapes and in other dtypes, joining and rolling."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay._ir import layouts, retyping, views
from tensorrelay._ir.basics import Copy
from tensorrelay._ir.errors import NoSuchAxis
from tensorrelay._ir.placement import Placement, extents, whole, within
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import here, op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks, concatenation, elementwise, memory, transfer
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor, blank
from tensorrelay._passes import mirrors
from tensorrelay._passes.buffers import Mirror, ReadOnly
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.reshard.exchange import Exchange
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Box, Layout, Shape, row_major
from tensorrelay_workers.protocol.region import Region

_MOST_RUNS = 64
"""A reshape's result is split along a later axis only if that gives a worker at most this many runs."""


def view(op: str, x: Tensor, key: Any) -> Tensor:
    """`x[key]` for a basic key, and never an element."""
    return x._view(op, views.sliced(x._spec, key) or views.indexed(x._spec, key))


def permute_dims(x: Any, /, axes: Sequence[int]) -> Any:
    """A view whose axis `i` is the axis `axes[i]` of `x`."""
    op = "permute_dims"
    shape = checks.tensor(op, "x", x).shape
    order = tuple(checks.axis(op, axis, shape) for axis in (axes if np.iterable(axes) else [axes]))
    if sorted(order) != list(range(len(shape))):
        raise UsageError(f"{op}: x is {shape}, so axes must name each of its axes once, got {axes!r:.80}")
    return x._view(op, views.permuted(x._spec, order))


def broadcast_to(x: Any, /, shape: int | Sequence[int]) -> Any:
    """A view that repeats `x`. Where it does repeat, it cannot be written."""
    op = "broadcast_to"
    spec, wanted = checks.tensor(op, "x", x)._spec, layouts.extents(op, shape)
    layouts.require_sane(op, wanted, spec.dtype)
    if not layouts.broadcasts(x.shape, wanted):
        raise UsageError(f"{op}: x is {x.shape}, which does not broadcast to {wanted}")
    return x._view(op, views.broadcast(spec, wanted))


def expand_dims(x: Any, /, axis: int | tuple[int, ...] = 0) -> Any:
    """A view with an axis of size 1 at each of these positions of the result."""
    return _expanded("expand_dims", checks.tensor("expand_dims", "x", x), axis)


def _expanded(op: str, x: Tensor, axis: Any) -> Tensor:
    given = [
        checks.integer(op, "axis", each) for each in (axis if isinstance(axis, tuple | list) else [axis])
    ]
    rank = x.ndim + len(given)
    places = {each % rank for each in given if -rank <= each < rank}
    if len(places) < len(given):
        raise NoSuchAxis(
            f"{op}: axis is {axis}, but the result has axes {-rank} to {rank - 1}, and each can be new once"
        )
    return view(op, x, tuple(None if at in places else views.ALL for at in range(rank)))


def squeeze(x: Any, /, axis: int | tuple[int, ...] | None = None) -> Any:
    """A view without these axes of size 1, or without all of them."""
    shape = checks.tensor("squeeze", "x", x).shape
    gone = [at for at in checks.axes("squeeze", axis, shape) if axis is not None or shape[at] == 1]
    for at in gone:
        if shape[at] != 1:
            raise UsageError(f"squeeze: x is {shape}, and axis {at} has size {shape[at]} rather than 1")
    return view("squeeze", x, tuple(0 if at in gone else views.ALL for at in range(len(shape))))


# Other dtypes


def reinterpret(site: str, x: Tensor, dtype: Any) -> Tensor:
    """`x.view(dtype)`: the same bytes. Another item size changes the length of the last axis."""
    op = op_of(site)
    name = checks.dtype(op, dtype)
    if name == x._spec.dtype:
        return x._view(op, x._spec)
    if (spec := retyping.reinterpreted(op, x._spec, name)) is None:
        x = _aligned(site, x, retyping.aligned(x._spec, name))
        spec = retyping.reinterpreted(op, x._spec, name)
        assert spec is not None
    with x._stream.lock:
        x._buffer.interval = None  # It bounds the integers of one dtype only.
        return x._view(op, spec)


def _aligned(site: str, x: Tensor, placement: Placement) -> Tensor:
    """A copy that stays in step with `x`."""

    return x._stream.atomically(
        x._spec.layouts, lambda: as_view(x, memory.copied(site, x, placement), Copy(), Copy())
    )


def as_view(x: Tensor, copy: Tensor, forwards: Primitive, backwards: Primitive | ReadOnly) -> Tensor:
    """Under the lock: keeps a new copy in step with `x`. `backwards` carries a write back, or refuses it."""
    if copy.size:
        back: Primitive | ReadOnly | None = x._buffer.read_only or backwards
        if isinstance(back, ReadOnly):
            copy._buffer.read_only, back = back, None
        mirrors.link(x._stream, Mirror(x._value, copy._value, forwards, back))
    copy._base = x._view("view", x._spec)._base
    return copy


def part(site: str, x: Tensor, imaginary: bool) -> Tensor:
    """`x.real` or `x.imag`, as a view. A real tensor's imaginary part is new zeros."""
    if x._spec.dtype.is_complex:
        return x._view(op_of(site), retyping.part(x._spec, imaginary))
    return elementwise.apply(site, "imag", x) if imaginary else x._view(op_of(site), x._spec)


# Reshaping


class Reshape(Composite):
    """Copies elements in C order to a C-ordered tensor of another shape, or `backwards` from one."""

    copies = True
    has_kernel = False
    backwards: bool = False

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        ordered, other = (inputs[0], outputs[0]) if self.backwards else (outputs[0], inputs[0])
        exchange = Exchange(inputs, outputs)
        for worker, held in ordered.spec.boxes.items():
            own = ordered.spec.layouts[worker]
            offset = own.offset
            for start, stop in _runs(ordered.spec.shape, held):
                for box in _boxes(other.spec.shape, start, stop):
                    run = Layout(own.dtype, extents(box), row_major(extents(box)), offset, own.capacity)
                    offset += run.size
                    for part, owner, layout in other.spec.pieces(box, worker):
                        ends = (
                            (owner, Region(other.slot, layout)),
                            (worker, Region(ordered.slot, run.cut(within(part, box)))),
                        )
                        exchange.move(*ends[self.backwards], *ends[not self.backwards])
        plan.exchange(exchange)


def _runs(shape: Shape, box: Box) -> Iterator[tuple[int, int]]:
    """The positions in C order of a box that is whole on all axes but one."""
    axis = next((at for at, extent in enumerate(shape) if box[at] != (0, extent)), None)
    if axis is None:
        return iter([(0, math.prod(shape))])
    inner, (start, stop) = math.prod(shape[axis + 1 :]), box[axis]
    firsts = (outer * shape[axis] for outer in range(math.prod(shape[:axis])))
    return (((first + start) * inner, (first + stop) * inner) for first in firsts)


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up a run of positions in C order."""
    if start >= stop or not shape:
        yield from [()] * (start < stop)
        return
    inner = math.prod(shape[1:])
    (first, head), (last, tail) = divmod(start, inner), divmod(stop, inner)
    if head or first == last:
        yield from (
            ((first, first + 1), *box) for box in _boxes(shape[1:], head, inner if first < last else tail)
        )
        first += 1
    if first < last:
        yield ((first, last), *whole(shape[1:]))
    if first <= last:
        yield from (((last, last + 1), *box) for box in _boxes(shape[1:], 0, tail))


def reshape(x: Any, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Any:
    """A view if the strides allow one, and else a copy. `copy` insists on one or the other."""
    return reshaped(here("reshape"), checks.tensor("reshape", "x", x), shape, copy)


def reshaped(site: str, x: Tensor, shape: Any, copy: bool | None = None) -> Tensor:
    op, spec = op_of(site), x._spec
    shape = layouts.solved(op, spec.view, shape)
    if not copy:
        try:
            viewed = views.reshaped(op, spec, shape)
        except UsageError:
            if copy is not None:
                raise
        else:
            return _mirrored(site, x, shape) if viewed is None else x._view(op, viewed)
    if (viewed := views.reshaped(op, Spec.fresh(spec.dtype, spec.shape, spec.placement), shape)) is not None:
        return memory.copied(site, x)._view(op, viewed)
    return _moved(site, x, shape)


def flattened(site: str, x: Tensor) -> Tensor:
    return x if x.ndim == 1 else reshaped(site, x, x.size)


def _moved(site: str, x: Tensor, shape: Shape) -> Tensor:
    placement = x._spec.placement
    if placement.axis is not None:
        workers, axes = (
            placement.workers,
            [at for at in range(len(shape)) if math.prod(shape[:at]) <= _MOST_RUNS],
        )
        axis = max(axes, key=lambda at: min(shape[at], len(workers)))
        placement = Placement.even(workers, axis, shape[axis])
    out = blank(x._stream, Spec.fresh(x._spec.dtype, shape, placement))
    bind(site, Reshape(), x, out=(out,))
    return out


def _mirrored(site: str, x: Tensor, shape: Shape) -> Tensor:
    return x._stream.atomically(
        x._spec.layouts, lambda: as_view(x, _moved(site, x, shape), Reshape(), Reshape(True))
    )


# Joining


def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Any:
    """Joins tensors along an axis that they have, or with `axis=None` flattens and joins them."""
    return concatenated(here("concat"), _tensors("concat", arrays), axis)


def concatenated(site: str, parts: Sequence[Tensor], axis: Any) -> Tensor:
    if axis is None:
        parts, axis = [flattened(site, part) for part in parts], 0
    return concatenation.joined(site, parts, checks.axis(op_of(site), axis, parts[0].shape))


def stack(arrays: Sequence[Any], /, axis: int = 0) -> Any:
    """Joins tensors of one shape along a new axis."""
    site, parts, axis = here("stack"), _tensors("stack", arrays), checks.integer("stack", "axis", axis)
    for at, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise UsageError(
                f"stack: arrays[0] is {parts[0].shape} and arrays[{at}] is {part.shape}; they must agree. "
                "Did you mean tr.concat?"
            )
    return concatenated(site, [_expanded("stack", part, axis) for part in parts], axis)


def tensor_or_host(op: str, value: Any, cast_to: DType | None = None) -> Tensor | NDArray[Any]:
    """A list that holds tensors is stacked on the workers. Only host data is cast."""
    if isinstance(value, Tensor):
        return value
    try:
        return checks.host_array(op, value, cast_to)
    except checks.TensorInside as inside:
        if not isinstance(value, Sequence):
            raise
        stream, placement = inside.stream, inside.placement.along(None)
    parts = [tensor_or_host(op, each, cast_to) for each in value]
    stacked: Tensor = stack(
        [
            each if isinstance(each, Tensor) else transfer.uploaded(stream, here(op), each, placement)
            for each in parts
        ]
    )
    return stacked


def roll(x: Any, /, shift: int | tuple[int, ...], axis: int | tuple[int, ...] | None = None) -> Any:
    """A copy, shifted along an axis or through the flattened tensor. What leaves one end enters the other."""
    site, x = here("roll"), checks.tensor("roll", "x", x)
    if axis is None:
        return reshaped(site, roll(flattened(site, x), shift, 0), x.shape)
    if np.ndim(shift) > 1 or np.ndim(axis) > 1 or len({np.size(shift), np.size(axis)} - {1}) > 1:
        raise UsageError(f"roll: needs one shift, or one for each axis; got {shift!r:.80} for {axis!r:.80}")
    rolled = x
    for steps, given in np.broadcast(np.array(shift, object), np.array(axis, object)):
        at = checks.axis("roll", given, x.shape)
        cut = -checks.integer("roll", "shift", steps) % max(x.shape[at], 1)
        ends = (view("roll", rolled, (*[views.ALL] * at, end)) for end in (slice(cut, None), slice(cut)))
        rolled = concatenated(site, [*ends], at)
    return memory.copied(site, x) if rolled is x else rolled


def _tensors(op: str, arrays: Any) -> list[Tensor]:
    if not isinstance(arrays, Sequence) or not arrays:
        raise UsageError(f"{op}: arrays must be a list or tuple of one tensor or more, got {arrays!r:.80}")
    return [checks.tensor(op, f"arrays[{at}]", each) for at, each in enumerate(arrays)]
