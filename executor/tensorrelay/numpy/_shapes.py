"""Views with other shapes and axes."""

from typing import Any

import numpy as np

from tensorrelay._ir.site import here
from tensorrelay._ops import checks, manipulation, orders
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.buffers import Buffer
from tensorrelay.numpy._base import ALL, along, arrays, asarray, is_text
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.region import Region

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_to", "expand_dims", "flip",
    "fliplr", "flipud", "matrix_transpose", "may_share_memory", "moveaxis", "permute_dims", "ravel",
    "reshape", "rollaxis", "rot90", "shares_memory", "squeeze", "swapaxes", "transpose", "unstack",
]  # fmt: skip


def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    x, order = asarray(a), orders.letter("reshape", order, "AFC")
    if order == "F" or orders.in_memory("reshape", x, order) != (*range(x.ndim),):
        return reshape(x.T, tuple(shape)[::-1] if np.iterable(shape) else shape, copy=copy).T
    return manipulation.reshaped(here("reshape"), x, shape, copy)


def ravel(a: Any, order: str = "C") -> Any:
    """A view only if the elements already lie one after another in that order."""
    x = asarray(a)
    if order != "C":
        x = transpose(x, orders.in_memory("ravel", x, order or "C"))
    return x.reshape(-1, copy=None if x._spec.view.is_contiguous and not x._is_scalar else True)


def transpose(a: Any, axes: Any = None) -> Any:
    return asarray(a).T if axes is None else manipulation.permute_dims(asarray(a), axes)


permute_dims = transpose


def matrix_transpose(x: Any, /) -> Any:
    return asarray(x).mT


def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    x = asarray(a)
    order, (first, second) = [*range(x.ndim)], (checks.axis("swapaxes", at, x.shape) for at in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(x, order)


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    x = asarray(a)
    moved, places = (checks.axes("moveaxis", each, x.shape) for each in (source, destination))
    if len(moved) != len(places):
        raise UsageError(f"moveaxis: source has {len(moved)} axes and destination {len(places)}")
    order = [at for at in range(x.ndim) if at not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    x = asarray(a)
    axis, start = checks.axis("rollaxis", axis, x.shape), start + x.ndim * (start < 0)
    return moveaxis(x, axis, start - (axis < start))


def expand_dims(a: Any, axis: Any = 0) -> Any:
    return manipulation.expand_dims(asarray(a), axis)


def squeeze(a: Any, axis: Any = None) -> Any:
    return manipulation.squeeze(asarray(a), axis)


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    return manipulation.broadcast_to(asarray(array), shape)


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    """None and text, which Matplotlib's `bar` passes beside its heights, give NumPy arrays."""
    on_host = {at: np.asarray(each) for at, each in enumerate(args) if _holds_no_numbers(each)}
    tensors = iter(arrays(*(each for at, each in enumerate(args) if at not in on_host)))
    given = [on_host[at] if at in on_host else next(tensors) for at in range(len(args))]
    shape = np.broadcast_shapes(*(x.shape for x in given))
    return tuple((np.broadcast_to if at in on_host else broadcast_to)(x, shape) for at, x in enumerate(given))


def _holds_no_numbers(value: Any) -> bool:
    return value is None or is_text(value) or (isinstance(value, np.ndarray) and value.dtype == object)


def _at_least(keys: list[Any], given: tuple[Any, ...]) -> Any:
    """`keys` has the one for each rank that is too low."""
    own = (x.copy() if x._is_scalar else x for x in arrays(*given))
    raised = tuple(x[keys[x.ndim]] if x.ndim < len(keys) else x for x in own)
    return raised[0] if len(raised) == 1 else raised


def atleast_1d(*arys: Any) -> Any:
    return _at_least([None], arys)


def atleast_2d(*arys: Any) -> Any:
    return _at_least([(None, None), None], arys)


def atleast_3d(*arys: Any) -> Any:
    return _at_least([(None, None, None), (None, ALL, None), (ALL, ALL, None)], arys)


def flip(m: Any, axis: Any = None) -> Any:
    x = asarray(m)
    axes = checks.axes("flip", axis, x.shape)
    return x[tuple(slice(None, None, -1) if at in axes else ALL for at in range(x.ndim))]


def flipud(m: Any) -> Any:
    return flip(m, 0)


def fliplr(m: Any) -> Any:
    return flip(m, 1)


def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Any:
    x = asarray(m)
    first, second = checks.axes("rot90", tuple(axes), x.shape)
    for _ in range(k % 4):
        x = swapaxes(flip(x, second), first, second)
    return x


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    x = asarray(x)
    axis = checks.axis("unstack", axis, x.shape)
    return tuple(x[along(axis, at)] for at in range(x.shape[axis]))


def may_share_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    """Whether they are views of one buffer."""
    return isinstance(a, Tensor) and isinstance(b, Tensor) and not _linked(a).isdisjoint(_linked(b))


def shares_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    """Whether they have an element in common. A view that had to move shares with its whole base."""
    if not may_share_memory(a, b):
        return False
    if {*a._buffer.leaves}.isdisjoint(b._buffer.leaves):
        return bool(a.size and b.size)
    return any(
        a._buffer.on(worker) is b._buffer.on(worker)
        and Region(0, own).overlaps(Region(0, b._spec.layouts[worker]))
        for worker, own in a._spec.layouts.items()
        if worker in b._spec.layouts
    )


def _linked(x: Tensor) -> set[Buffer]:
    """Its buffers, and those that they mirror."""
    found = [*x._buffer.leaves]
    for leaf in found:
        found += (each for mirror in leaf.mirrors for each in mirror.base[0].leaves if each not in found)
    return {*found}
