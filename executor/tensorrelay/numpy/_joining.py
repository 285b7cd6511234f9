"""Joining, splitting, padding and tiling."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrelay._ir.site import here
from tensorrelay._ops import checks, manipulation
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy import _creation
from tensorrelay.numpy._base import along, arrays, asarray, into, is_count, is_number, placed
from tensorrelay.numpy._shapes import atleast_1d, atleast_2d, atleast_3d, broadcast_to, moveaxis
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import resized

__all__ = [
    "append", "apply_along_axis", "apply_over_axes", "array_split", "block", "c_", "column_stack", "concat",
    "concatenate", "dsplit", "dstack", "hsplit", "hstack", "pad", "r_", "resize", "roll", "split", "stack",
    "tile", "vsplit", "vstack",
]  # fmt: skip


def _parts(op: str, given: Any, dtype: Any = None) -> list[Any]:
    if not len(given):
        raise UsageError(f"{op}: needs at least one array")
    return [asarray(part, dtype) for part in arrays(*given)]


def concatenate(
    arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    joined = manipulation.concatenated(here("concat"), _parts("concat", arrays, dtype), axis)
    return into("concat", out, joined, casting)


concat = concatenate


def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    return into("stack", out, manipulation.stack(_parts("stack", arrays, dtype), axis), casting)


def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return concatenate([*map(atleast_2d, _parts("vstack", tup))], 0, dtype=dtype)


def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [*map(atleast_1d, _parts("hstack", tup))]
    return concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype)


def dstack(tup: Any) -> Any:
    return concatenate([*map(atleast_3d, _parts("dstack", tup))], 2)


def column_stack(tup: Any) -> Any:
    return concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in _parts("column_stack", tup)], 1)


def append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return concatenate([arr, values], axis)


def block(arrays: Any) -> Any:
    def depth_of(nested: Any) -> int:
        return 1 + depth_of(nested[0]) if isinstance(nested, list) and nested else 0

    def join(nested: Any, depth: int) -> Any:
        if not depth:
            return nested
        parts = _parts("block", [join(each, depth - 1) for each in nested])
        rank = max(depth_of(arrays), *(part.ndim for part in parts))
        return concatenate([_creation.array(part, copy=None, ndmin=rank) for part in parts], -depth)

    return asarray(join(arrays, depth_of(arrays)), copy=not isinstance(arrays, list) or None)


class _Joiner:
    def __init__(self, join: Callable[[Any], Any]) -> None:
        self._join = join

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        like = next((item for item in items if isinstance(item, Tensor)), None)
        parts = [
            _creation.spelt_range(item, getattr(like, "device", None))
            if isinstance(item, slice)
            else item
            if is_number(item)
            else asarray(item, like=like)
            for item in items
        ]
        dtype = np.result_type(*(getattr(part, "dtype", part) for part in parts))
        return self._join([atleast_1d(asarray(part, dtype, like=like)) for part in parts])


r_, c_ = _Joiner(concatenate), _Joiner(column_stack)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    x = asarray(ary)
    axis = checks.axis("array_split", axis, x.shape)
    if (cuts := np.asarray(indices_or_sections)).ndim == 0:
        if (count := int(cuts)) < 1:
            raise UsageError(f"array_split: needs at least one section, got {count}")
        each, extra = divmod(x.shape[axis], count)
        cuts = np.array([at * each + min(at, extra) for at in range(1, count)], int)
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts.tolist(), None])]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = array_split(ary, indices_or_sections, axis)
    if is_count(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise UsageError(f"split: axis {axis} does not divide into {len(parts)} equal parts. Use array_split")
    return parts


def vsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return split(ary, indices_or_sections, 0)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return split(x := asarray(ary), indices_or_sections, min(x.ndim - 1, 1))


def dsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return split(ary, indices_or_sections, 2)


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    return manipulation.roll(asarray(a), np.asarray(shift).tolist(), axis)


def tile(A: Any, reps: Any) -> Any:
    counts = tuple(reps) if np.iterable(reps) else (reps,)
    x = _creation.array(A, copy=None, ndmin=len(counts))
    pairs = [*zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True)]
    spread = x[(*[None, slice(None)] * x.ndim, ...)]
    repeated = placed(broadcast_to(spread, [*itertools.chain(*pairs)]))
    return repeated.reshape([count * size for count, size in pairs])


def resize(a: Any, new_shape: Any) -> Any:
    x, size = asarray(a).reshape(-1), math.prod(np.atleast_1d(new_shape).tolist())
    if not x.size:
        return _creation.zeros(new_shape, x.dtype, like=x)
    return tile(x, -(-size // x.size))[:size].reshape(new_shape)


def pad(array: Any, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Any:
    x = asarray(array)
    if kwargs.get("reflect_type") == "even":
        del kwargs["reflect_type"]
    if isinstance(pad_width, dict):
        given = {checks.axis("pad", axis, x.shape): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(x.ndim)]
    option = {"constant": "constant_values", "linear_ramp": "end_values"}.get(mode)
    if mode not in (*_MIRRORS, *_STATISTICS, "constant", "empty", "linear_ramp") or kwargs.keys() - {option}:
        raise UsageError(f"pad: has no mode {mode!r}" + "".join(f" with {name}=" for name in kwargs))
    widths, values = (np.broadcast_to(each, (x.ndim, 2)) for each in (pad_width, kwargs.get(option or "", 0)))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise UsageError(f"pad: pad_width must be integers that are not negative, got {pad_width!r:.80}")
    for axis, ((before, after), (first, last)) in enumerate(zip(widths.tolist(), values, strict=True)):
        if before or after:
            size = x.shape[axis]
            ends = np.arange(-before, 0), np.arange(size, size + after)
            parts = (
                _padding(x, axis, places, mode, value)
                for places, value in zip(ends, (first, last), strict=True)
            )
            x = concatenate([next(parts), x, next(parts)], axis)
    return x if widths.any() else x.copy()


_MIRRORS: dict[str, Callable[[Any, int], Any]] = {
    "edge": lambda at, size: np.clip(at, 0, size - 1),
    "wrap": lambda at, size: at % size,
    "symmetric": lambda at, size: np.minimum(at % (2 * size), ~at % (2 * size)),
    "reflect": lambda at, size: np.minimum(at % max(2 * size - 2, 1), -at % max(2 * size - 2, 1)),
}
"""For each mode that repeats elements, the position within the array of a position beyond it."""
_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean"}


def _padding(x: Any, axis: int, places: Any, mode: str, value: Any) -> Any:
    size, shape = x.shape[axis], resized(x.shape, axis, len(places))
    if mode in ("constant", "empty") or not len(places):
        return _creation.full(shape, value, x.dtype, like=x)
    if not size:
        raise UsageError(f"pad: axis {axis} is empty, so only a constant can extend it")
    if mode in _MIRRORS:
        sources = _MIRRORS[mode](places, size)
        if len(sources) == 1:
            return x[along(axis, slice(sources[0], sources[0] + 1))]
        return x.take(sources, axis)
    if mode == "linear_ramp":
        edge = x[along(axis, 0 if places[0] < 0 else -1)]
        ramp = _creation.linspace(value, edge, len(places), endpoint=False, dtype=x.dtype, axis=axis)
        return ramp if places[0] < 0 else ramp[along(axis, slice(None, None, -1))]
    statistic = getattr(x, _STATISTICS[mode])(axis, keepdims=True)
    return broadcast_to((statistic.round() if x.dtype.kind in "iu" else statistic).astype(x.dtype), shape)


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the function on each line's tensor, one after another."""
    x = asarray(arr)
    axis, lines = checks.axis("apply_along_axis", axis, x.shape), moveaxis(x, axis, -1)
    outer: Sequence[int] = lines.shape[:-1]
    results = stack([func1d(lines[at], *args, **kwargs) for at in np.ndindex(*outer)])
    own = [*range(results.ndim - 1)]
    results = results.reshape([*outer, *results.shape[1:]])
    return moveaxis(results, [len(outer) + at for at in own], [axis + at for at in own])


def apply_over_axes(func: Callable[[Any, int], Any], a: Any, axes: Any) -> Any:
    x = asarray(a)
    for axis in checks.axes("apply_over_axes", axes, x.shape):
        result = func(x, axis)
        x = result if result.ndim == x.ndim else manipulation.expand_dims(result, axis)
    return x
