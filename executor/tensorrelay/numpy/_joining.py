"""Joining, splitting, padding and tiling."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrelay._ir.site import here
from tensorrelay._ops import checks, manipulation
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy import _creation
from tensorrelay.numpy._base import along, arrays, asarray, into, is_count, is_number, placed
from tensorrelay.numpy._host import takes_labels
from tensorrelay.numpy._shapes import atleast_1d, atleast_2d, atleast_3d, broadcast_to, moveaxis
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "append", "apply_along_axis", "apply_over_axes", "array_split", "block", "c_", "column_stack", "concat",
    "concatenate", "dsplit", "dstack", "hsplit", "hstack", "r_", "resize", "roll", "split", "stack", "tile",
    "vsplit", "vstack",
]  # fmt: skip


def _parts(op: str, given: Any, dtype: Any = None) -> list[Any]:
    if not len(given):
        raise UsageError(f"{op}: needs at least one array")
    return [asarray(part, dtype) for part in arrays(*given)]


@takes_labels(1)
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
    """A leading string, as in `r_["0,2,1", a, b]`, replaces the first of its three numbers, or more."""

    def __init__(self, axis: int, rank: int, start: int) -> None:
        """An item of fewer axes than `rank` gains some, and its own then begin at `start`."""
        self._numbers = axis, rank, start

    def __getitem__(self, key: Any) -> Any:
        items, given = [*key] if isinstance(key, tuple) else [key], []
        if isinstance(items[0], str):
            if not re.fullmatch(r"( *-?\d+ *,){1,3}", f"{items[0]},"):
                raise UsageError(f"r_ and c_: a string must be up to three integers, got {items[0]!r}")
            given = [*map(int, items.pop(0).split(","))]
        axis, rank, start = *given, *self._numbers[len(given) :]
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
        return concatenate([_widened(asarray(part, dtype, like=like), rank, start) for part in parts], axis)


def _widened(x: Any, rank: int, start: int) -> Any:
    missing = max(rank - x.ndim, 0)
    before = start % (missing + 1)
    return x[(*[None] * before, ..., *[None] * (missing - before))]


r_, c_ = _Joiner(0, 1, -1), _Joiner(-1, 2, 0)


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
