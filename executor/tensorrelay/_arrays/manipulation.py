"""Views at other shapes, and joining."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._arrays import elementwise, library, promotion
from tensorrelay._arrays.axes import axes_of, axis_of
from tensorrelay._arrays.dispatch import or_sharded
from tensorrelay._core import views
from tensorrelay._core.site import here, op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks, memory
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape

PARTS_AN_OP = 256
"""A signature has a limit, so a longer list is joined by several ops."""


@or_sharded("manipulation")
def permute_dims(x: Any, /, axes: Sequence[int]) -> Any:
    """A view whose axis `i` is the axis `axes[i]` of `x`."""
    layout = checks.tensor("permute_dims", "x", x)._layout
    return x._view("permute_dims", layout.permute(order_of(x.shape, axes)))


def order_of(shape: Shape, axes: Any) -> Shape:
    op = "permute_dims"
    order = tuple(axis_of(op, axis, shape) for axis in (axes if np.iterable(axes) else [axes]))
    if sorted(order) != list(range(len(shape))):
        raise UsageError(f"{op}: x is {shape}, so axes must name each of its axes once, got {axes!r:.80}")
    return order


@or_sharded("manipulation")
def broadcast_to(x: Any, /, shape: int | Sequence[int]) -> Any:
    """A view that repeats `x`. Where it does repeat, it cannot be written."""
    op = "broadcast_to"
    layout, wanted = checks.tensor(op, "x", x)._layout, views.extents(op, shape)
    views.require_sane(op, wanted, layout.dtype)
    if not checks.broadcasts(x.shape, wanted):
        raise UsageError(f"{op}: x is {x.shape}, which does not broadcast to {wanted}")
    return x._view(op, layout.broadcast_to(wanted))


@or_sharded("manipulation")
def reshape(x: Any, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Any:
    """A view if the strides allow one, and else a copy. `copy` insists on one or the other."""
    return reshaped(here("reshape"), checks.tensor("reshape", "x", x), shape, copy)


def reshaped(site: str, x: DenseTensor, shape: Any, copy: bool | None = None) -> DenseTensor:
    op = op_of(site)
    shape = views.solved(op, x._layout, shape)
    if not copy:
        try:
            layout = views.reshaped(op, x._layout, shape)
        except UsageError:
            if copy is not None:
                raise
        else:
            return x._view(op, layout)
    return memory.create(x._buffer.driver, site, x, shape)


@or_sharded("manipulation")
def expand_dims(x: Any, /, axis: int | tuple[int, ...] = 0) -> Any:
    """A view with an axis of size 1 at each of these positions of the result."""
    return x[expanding("expand_dims", checks.tensor("expand_dims", "x", x).ndim, axis)]


def expanding(op: str, rank: int, axis: Any) -> tuple[Any, ...]:
    """The key that adds these axes."""
    given = [
        checks.integer(op, "axis", each) for each in (axis if isinstance(axis, tuple | list) else [axis])
    ]
    rank += len(given)
    places = {each % rank for each in given if -rank <= each < rank}
    if len(places) < len(given):
        raise UsageError(
            f"{op}: axis is {axis}, but the result has axes {-rank} to {rank - 1}, and each can be new once"
        )
    return (*(None if at in places else slice(None) for at in range(rank)), ...)


@or_sharded("manipulation")
def squeeze(x: Any, /, axis: int | tuple[int, ...] | None = None) -> Any:
    """A view without these axes of size 1, or without all of them."""
    return x[squeezing(checks.tensor("squeeze", "x", x).shape, axis)]


def squeezing(shape: Shape, axis: Any) -> tuple[Any, ...]:
    """The key of the view without these axes."""
    gone = [at for at in axes_of("squeeze", axis, shape) if axis is not None or shape[at] == 1]
    for at in gone:
        if shape[at] != 1:
            raise UsageError(f"squeeze: x is {shape}, and axis {at} has size {shape[at]} rather than 1")
    return (*(0 if at in gone else slice(None) for at in range(len(shape))), ...)


@or_sharded("manipulation")
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Any:
    """Joins tensors along an axis that they have, or with `axis=None` flattens and joins them."""
    return concatenated(here("concat"), _tensors("concat", arrays), axis)


def concatenated(site: str, parts: Sequence[DenseTensor], axis: Any) -> DenseTensor:
    op = op_of(site)
    if axis is None:
        parts, axis = [reshaped(site, part, math.prod(part.shape)) for part in parts], 0
    axis, shape, dtype = joined(op, parts, axis)
    parts = [elementwise.beside(site, parts[0], part) for part in parts]
    out = library.result(site, parts[0], dtype, shape)
    start = 0
    for at in range(0, len(parts), PARTS_AN_OP):
        some = [library.in_dtype(site, part, dtype) for part in parts[at : at + PARTS_AN_OP]]
        stop = start + sum(part.shape[axis] for part in some)
        span = views.indexed(out._layout, (*[slice(None)] * axis, slice(start, stop)))
        uses = [library.filling(out, span), *(library.reading("part", part) for part in some)]
        library.submit(site, "concat", uses, axis=axis)
        start = stop
    return out


def joined(op: str, parts: Sequence[Any], axis: Any) -> tuple[int, Shape, str]:
    """The axis, and the shape and dtype of the result."""
    first = parts[0].shape
    axis = axis_of(op, axis, first)
    before, behind = first[:axis], first[axis + 1 :]
    for at, part in enumerate(parts):
        if len(part.shape) != len(first) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, behind):
            raise UsageError(
                f"{op}: arrays[0] is {first} and arrays[{at}] is {part.shape}; "
                f"they must agree on every axis but {axis}"
            )
    shape = (*before, sum(part.shape[axis] for part in parts), *behind)
    return axis, shape, _promoted(sorted({part.dtype.name for part in parts}))


def _promoted(dtypes: Sequence[str]) -> str:
    # Pair by pair would give a wider dtype than NumPy's for int8, uint8 and float16.
    own = [dtype for dtype in dtypes if dtype not in library.FOREIGN]
    names = [dtype for dtype in dtypes if dtype in library.FOREIGN] + (
        [np.result_type(*own).name] if own else []
    )
    return functools.reduce(lambda one, other: promotion.common(DTYPES[one], DTYPES[other]), names)


@or_sharded("manipulation")
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Any:
    """Joins tensors of one shape along a new axis."""
    return stacked(here("stack"), _tensors("stack", arrays), axis)


def stacked(site: str, parts: Sequence[DenseTensor], axis: Any) -> DenseTensor:
    op = op_of(site)
    axis = checks.integer(op, "axis", axis)
    require_stackable(op, parts)
    return concatenated(site, [part[expanding(op, part.ndim, axis)] for part in parts], axis)


def require_stackable(op: str, parts: Sequence[Any]) -> None:
    for at, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise UsageError(
                f"{op}: arrays[0] is {parts[0].shape} and arrays[{at}] is {part.shape}; they must agree. "
                "Did you mean tr.concat?"
            )


def _tensors(op: str, arrays: Any) -> list[DenseTensor]:
    if not isinstance(arrays, Sequence) or not arrays:
        raise UsageError(f"{op}: arrays must be a list or tuple of one tensor or more, got {arrays!r:.80}")
    return [checks.tensor(op, f"arrays[{at}]", each) for at, each in enumerate(arrays)]
