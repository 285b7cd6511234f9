"""Taking and putting by position, diagonals and triangles."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import views
from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import assignment, checks, functions, indexing, orders
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy import _creation
from tensorrelay.numpy._base import arrays, asarray, in_common, into, is_number, operand
from tensorrelay.numpy._host import takes_labels, writes_host_arrays
from tensorrelay.numpy._joining import resize, stack
from tensorrelay.numpy._shapes import broadcast_arrays, broadcast_to, moveaxis
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "choose", "copyto", "diag", "diag_indices", "diag_indices_from", "diagflat", "diagonal", "fill_diagonal",
    "ix_", "put", "put_along_axis", "putmask", "ravel_multi_index", "take", "take_along_axis", "tril", "triu",
    "unravel_index", "where",
]  # fmt: skip


@takes_labels(3)
def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    """With the condition alone, its `nonzero`."""
    if x is None and y is None:
        return asarray(condition).nonzero()
    if x is None or y is None:
        raise UsageError("where: takes a condition and two choices, or the condition alone")
    given = (condition, x, y)
    if not any(isinstance(each, Tensor) for each in given):
        given = (asarray(condition), x, y)
    lead = next(each for each in given if isinstance(each, Tensor))
    return functions.where(*(each if isinstance(each, np.ndarray) else operand(each, lead) for each in given))


def _within(op: str, index: Any, size: int, mode: str, beside: Any) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise UsageError(f'{op}: mode must be "raise", "wrap" or "clip", got {mode!r}')
    if mode == "raise":
        return index
    index = asarray(index, like=beside)
    return index % size if mode == "wrap" else functions.clip(index, 0, size - 1)


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
    x = asarray(a, like=indices)
    size = x.size if axis is None else x.shape[checks.axis("take", axis, x.shape)]
    return into("take", out, indexing.take(x, _within("take", indices, size, mode, x), axis))


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    return indexing.take_along_axis(asarray(arr, like=indices), indices, axis)


@writes_host_arrays
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    x: Any = checks.tensor("put", "a", a)
    index = asarray(_within("put", ind, x.size, mode, x), like=x).reshape(-1)
    values = v if is_number(v) else asarray(v, like=x).reshape(-1)
    if not is_number(values) and values.size not in (1, index.size):
        values = resize(values, index.size)
    if x.ndim < 2:
        x.reshape(-1)[index] = values
    else:
        x[tuple(_coordinates(index, x.shape))] = values


@writes_host_arrays
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    x, index = arrays(checks.tensor("put_along_axis", "arr", arr), indices)
    if axis is None:
        put(x, index, values)
        return
    key = [*ix_(*(_creation.arange(size, device=x.device) for size in x.shape))]
    key[checks.axis("put_along_axis", axis, x.shape)] = index
    x[tuple(key)] = values


@writes_host_arrays
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    x: Any = checks.tensor("putmask", "a", a)
    if not is_number(values) and (values := asarray(values, like=x)).shape != x.shape:
        values = resize(values, x.shape)
    x[...] = where(asarray(mask, like=x).reshape(x.shape), asarray(values, x.dtype, like=x), x)


@writes_host_arrays
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    x = checks.tensor("copyto", "dst", dst)
    value = operand(src, x)
    given = (
        np.result_type(value, x.dtype)
        if type(value) in (int, float, complex)
        else np.dtype(getattr(value, "dtype", bool))
    )
    if not np.can_cast(given, x.dtype, casting):
        raise Unsupported(f"copyto: cannot cast {given} to {x.dtype} by the rule {casting!r}")
    if where is not True:
        value = functions.where(where, asarray(value, x.dtype, like=x), x)
    assignment.assign(here("copyto"), x, value)


def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    index = asarray(a, like=choices[0])
    index, *options = broadcast_arrays(index, *in_common(*choices, like=index))
    index = _within("choose", index.astype("int64"), len(options), mode, index)
    # A negative index is an error here, and not one from the end.
    index = where(index < 0, index - len(options), index)
    return into("choose", out, take_along_axis(stack(options, -1), index[..., None], -1)[..., 0])


def ix_(*args: Any) -> tuple[Any, ...]:
    given = [x.nonzero()[0] if x.dtype == bool else x for x in arrays(*args)]
    return _creation.meshgrid(*given, indexing="ij", sparse=True, copy=False)


def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Any, ...]:
    if is_number(indices):
        return np.unravel_index(indices, shape, order)  # type: ignore[call-overload, no-any-return]
    flat, sizes = asarray(indices), np.atleast_1d(shape).tolist()
    step = 1 if orders.letter("unravel_index", order, "FC") == "C" else -1
    slowest, *others = _coordinates(flat.astype("int64", casting="same_kind"), sizes[::step])
    # A gather fails for a position that is out of range, with no wait here.
    size = sizes[::step][0]
    checked = _creation.arange(size, like=flat).take(where(slowest < 0, slowest - size, slowest))
    return (checked, *others)[::step]


def _coordinates(flat: Any, shape: Sequence[int]) -> list[Any]:
    """In C order. The first shows a position that is out of range."""
    counts = [flat // math.prod(shape[at + 1 :]) for at in range(len(shape))]
    return [counts[0], *(count % size for count, size in zip(counts[1:], shape[1:], strict=True))]


def ravel_multi_index(
    multi_index: Sequence[Any], dims: Sequence[int], mode: Any = "raise", order: str = "C"
) -> Any:
    """With the mode "raise" it blocks, to check the indices."""
    modes = [mode] * len(dims) if isinstance(mode, str) else mode
    axes, flat = [*zip(arrays(*multi_index), dims, modes, strict=True)], 0
    for index, size, own in axes if orders.letter("ravel_multi_index", order, "FC") == "C" else axes[::-1]:
        if own == "raise" and ((index < 0) | (index >= size)).any():
            raise UsageError(f"ravel_multi_index: an index is out of range for an axis of size {size}")
        flat = flat * size + _within("ravel_multi_index", index.astype("int64"), size, own, index)
    return flat


def flat_positions(x: Any, key: Any) -> Any:
    """In C order, those of the elements that a key selects."""
    items = key if isinstance(key, tuple) else (key,)
    if len(items) == x.ndim and not any(
        item is None or item is ... or isinstance(item, slice) for item in items
    ):
        given = arrays(*items, device=x.device)
        if all(index.dtype != bool for index in given):
            # Each index picks from its axis's offsets, and so is checked.
            offsets = [
                _creation.arange(size, like=x) * math.prod(x.shape[at + 1 :])
                for at, size in enumerate(x.shape)
            ]
            return sum(own[index] for own, index in zip(offsets, given, strict=True))
    return _creation.arange(x.size, like=x).reshape(x.shape)[key]


# Diagonals and triangles


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """A view. As in CuPy, it can be written."""
    if (x := asarray(a)).ndim < 2:
        raise UsageError(f"diagonal: needs two dimensions or more, got shape {x.shape}")
    x, offset = moveaxis(x, (axis1, axis2), (-2, -1)), checks.integer("diagonal", "offset", offset)
    row, column = max(-offset, 0), max(offset, 0)
    size = max(min(x.shape[-2] - row, x.shape[-1] - column), 0)
    square = x[..., row : row + size, column : column + size]
    return square._view("diagonal", views.diagonal(square._spec))


def diag(v: Any, k: int = 0) -> Any:
    if (x := asarray(v)).ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise UsageError(f"diag: needs one dimension or two, got shape {x.shape}")
    matrix = _creation.zeros((len(x) + abs(k),) * 2, x.dtype, like=x)
    diagonal(matrix, k)[...] = x
    return matrix


def diagflat(v: Any, k: int = 0) -> Any:
    return diag(asarray(v).reshape(-1), k)


@writes_host_arrays
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x: Any = checks.tensor("fill_diagonal", "a", a)
    if x.ndim < 2 or (x.ndim > 2 and len({*x.shape}) > 1):
        raise UsageError(f"fill_diagonal: needs a matrix, or more axes of one size; got shape {x.shape}")
    if wrap and len(x) > x.shape[1]:
        x.flat[:: x.shape[1] + 1] = val
        return
    while x.ndim > 1:
        x = diagonal(x)
    if is_number(val):
        x[...] = val
    elif (values := asarray(val, like=x)).size:
        x[...] = resize(values, len(x))


def diag_indices(n: int, ndim: int = 2) -> tuple[Any, ...]:
    return (_creation.arange(n),) * ndim


def diag_indices_from(arr: Any) -> tuple[Any, ...]:
    return (_creation.arange(len(arr), like=arr),) * int(arr.ndim)


def _triangle(op: str, m: Any, keeps: Callable[[Any], Any]) -> Any:
    if (x := asarray(m)).ndim < 2:
        x = broadcast_to(x, x.shape * 2)
    rows, columns = (_creation.arange(size, like=x) for size in x.shape[-2:])
    return where(keeps(columns - rows[:, None]), x, x.dtype.type(0))


def tril(m: Any, k: int = 0) -> Any:
    return _triangle("tril", m, lambda offset: offset <= k)


def triu(m: Any, k: int = 0) -> Any:
    return _triangle("triu", m, lambda offset: offset >= k)
