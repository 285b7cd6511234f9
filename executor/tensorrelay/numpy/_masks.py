"""Selecting, removing and repeating elements. Where the result's shape depends on values, the call blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrelay._ir.errors import OutOfRange, Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import blocking, checks, indexing, manipulation, masks, scans
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy import _creation
from tensorrelay.numpy._base import ALL, along, arrays, asarray, into
from tensorrelay.numpy._host import writes_host_arrays
from tensorrelay.numpy._indexing import where
from tensorrelay.numpy._joining import concatenate, resize, stack
from tensorrelay.numpy._shapes import broadcast_to, moveaxis
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "argwhere", "compress", "delete", "extract", "flatnonzero", "insert", "mask_indices", "nonzero", "place",
    "repeat", "tril_indices", "tril_indices_from", "trim_zeros", "triu_indices", "triu_indices_from",
]  # fmt: skip


def nonzero(a: Any) -> tuple[Any, ...]:
    return masks.nonzero(here("nonzero"), asarray(a))


def flatnonzero(a: Any) -> Any:
    return masks.flatnonzero(here("flatnonzero"), asarray(a))


def argwhere(a: Any) -> Any:
    x = asarray(a)
    return stack(nonzero(x)).T if x.ndim else flatnonzero(x)[:, None][:, :0]


def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Any:
    mask, given = arrays(condition, a)
    x, axis = flat_or_along("compress", given, axis)
    if mask.ndim != 1:
        raise UsageError(f"compress: the condition must be a vector, got shape {mask.shape}")
    size = min(len(mask), x.shape[axis])
    if len(mask) > size and mask[size:].any():
        raise OutOfRange(f"compress: the condition selects beyond axis {axis}, of size {size}")
    kept = masks.compress(here("compress"), x[along(axis, slice(size))], asarray(mask[:size], bool), axis)
    return into("compress", out, kept)


def extract(condition: Any, arr: Any) -> Any:
    mask, x = arrays(condition, arr)
    return compress(mask.reshape(-1), x)


@writes_host_arrays
def place(arr: Any, mask: Any, vals: Any) -> None:
    x: Any = checks.tensor("place", "arr", arr)
    chosen, values = asarray(mask, bool, like=x).reshape(x.shape), asarray(vals, like=x).reshape(-1)
    if values.size != 1:
        count = int(blocking.read(here("place"), chosen.sum()))
        if count and not values.size:
            raise UsageError("place: there are no values to place")
        values = resize(values, count)
    x[chosen] = values


def flat_or_along(op: str, a: Any, axis: int | None) -> tuple[Any, int]:
    """With no axis, or with no dimensions, the flattened tensor and its one axis."""
    x = asarray(a)
    x = x.reshape(-1) if axis is None or not x.ndim else x
    return x, checks.axis(op, axis or 0, x.shape)


def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    x, axis = flat_or_along("delete", asarray(arr, like=obj), axis)
    size = x.shape[axis]
    if isinstance(obj, int | np.integer) and -size <= obj < size:
        at = int(obj) % size
        return concatenate([x[along(axis, slice(at))], x[along(axis, slice(at + 1, None))]], axis)
    kept = _creation.ones(size, bool, like=x)
    kept[obj if isinstance(obj, slice) else (obj,)] = False
    return masks.compress(here("delete"), x, kept, axis)


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    """It reads the positions."""
    x, axis = flat_or_along("insert", asarray(arr, like=values), axis)
    size, new = x.shape[axis], asarray(values, x.dtype, like=x)
    given = np.arange(*obj.indices(size)) if isinstance(obj, slice) else np.asarray(obj)
    given = np.flatnonzero(given) if given.dtype == bool else given
    if given.ndim > 1 or (given.size and given.dtype.kind not in "iu"):
        raise Unsupported(f"insert: needs an integer, a slice or a vector of integers, got {obj!r:.80}")
    places = given.astype(np.int64).reshape(-1)
    if ((places < -size) | (places > size)).any():
        raise OutOfRange(f"insert: a position is out of range for axis {axis} of size {size}")
    places[places < 0] += size
    if len(places) == 1:
        new = new[(*[None] * (x.ndim - new.ndim), ...)]
        new = new if given.ndim else moveaxis(new, 0, axis)
        new = broadcast_to(new, (*x.shape[:axis], new.shape[axis], *x.shape[axis + 1 :]))
        return concatenate(
            [x[along(axis, slice(places[0]))], new, x[along(axis, slice(places[0], None))]], axis
        )
    places[np.argsort(places, stable=True)] += np.arange(len(places))
    result = _creation.zeros((*x.shape[:axis], size + len(places), *x.shape[axis + 1 :]), x.dtype, like=x)
    is_old = _creation.ones(size + len(places), bool, like=x)
    is_old[places] = False
    result[along(axis, places)], result[along(axis, is_old)] = new, x
    return result


def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    x, ends = asarray(filt), trim.lower()
    if ends not in ("f", "b", "fb", "bf"):
        raise UsageError(f'trim_zeros: trim must be "f", "b" or "fb", got {trim!r}')
    key = [ALL] * x.ndim
    for at in checks.axes("trim_zeros", axis, x.shape):
        used, size = x.any(tuple(other for other in range(x.ndim) if other != at)), x.shape[at]
        steps = _creation.arange(size, like=x)
        bounds = stack([where(used, steps, size).min(initial=size), where(used, steps + 1, 0).max(initial=0)])
        start, stop = blocking.read(here("trim_zeros"), bounds).tolist()
        key[at] = slice(start if "f" in ends else 0, stop if "b" in ends else size)
    return x[(*key, ...)]


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    """It blocks unless `repeats` is one number on the host."""
    site = here("repeat")
    x, axis = flat_or_along("repeat", asarray(a, like=repeats), axis)
    before, size, behind = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    counts: Any = manipulation.tensor_or_host("repeat", repeats)
    if counts.size and counts.dtype.kind not in "biu":
        raise Unsupported(f"repeat: repeats must be integers, got {counts.dtype}")
    if counts.shape not in ((), (1,), (size,)):
        raise UsageError(
            f"repeat: needs one count, or {size}, one for each position; got shape {counts.shape}"
        )
    if counts.size == 1:
        least = int((blocking.read(site, counts) if isinstance(counts, Tensor) else counts).item())
        total = least * size
    else:
        counts = asarray(counts, "int64", like=x)
        least, total = blocking.read(site, stack([counts.min(initial=0), counts.sum()])).tolist()
    if least < 0:
        raise UsageError(f"repeat: a count cannot be negative, got {least}")
    if counts.size == 1:
        copies = broadcast_to(x[(*[ALL] * (axis + 1), None)], (*before, size, least, *behind))
        return copies.reshape((*before, total, *behind), copy=True)
    # A position's source is the number of runs that have ended by then.
    ended = indexing.scatter_add(_creation.zeros(total + 1, "int64", like=x), scans.cumulative_sum(counts), 1)
    return indexing.take(x, scans.cumulative_sum(ended[:-1]), axis)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Any, ...]:
    return nonzero(_creation.tri(n, m, k, bool))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Any, ...]:
    return nonzero(~_creation.tri(n, m, k - 1, bool))


def _lower_triangle(op: str, arr: Any, k: int) -> Any:
    if (x := asarray(arr)).ndim != 2:
        raise UsageError(f"{op}: needs a matrix, got shape {x.shape}")
    return _creation.tri(x.shape[0], x.shape[1], k, bool, device=x.device)


def tril_indices_from(arr: Any, k: int = 0) -> tuple[Any, ...]:
    return nonzero(_lower_triangle("tril_indices_from", arr, k))


def triu_indices_from(arr: Any, k: int = 0) -> tuple[Any, ...]:
    return nonzero(~_lower_triangle("triu_indices_from", arr, k - 1))


def mask_indices(n: int, mask_func: Callable[[Any, int], Any], k: int = 0) -> tuple[Any, ...]:
    return nonzero(mask_func(_creation.ones((n, n), "int64"), k))
