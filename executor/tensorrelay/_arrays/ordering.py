"""Sorts and running sums."""

import math
from typing import Any

import numpy as np

from tensorrelay._arrays import library
from tensorrelay._arrays.axes import axis_of
from tensorrelay._arrays.dispatch import or_sharded
from tensorrelay._arrays.manipulation import reshaped
from tensorrelay._core.site import here, op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import axis_last, resized


@or_sharded("manipulation")
def sort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """A sorted copy. NaN counts as larger than everything, and ties keep their order either way."""
    return ordered(here("sort"), "sort", x, axis, descending=bool(descending))


@or_sharded("manipulation")
def argsort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """The int64 indices that `sort` would take. With `stable=False` ties may come in any order."""
    return ordered(here("argsort"), "argsort", x, axis, descending=bool(descending), stable=bool(stable))


def ordered(site: str, function: str, x: Any, axis: Any, **options: Any) -> DenseTensor:
    op = op_of(site)
    x = checks.tensor(op, "x", x)
    if axis is None:
        x, axis = reshaped(site, x, math.prod(x.shape)), 0
    axis, dtype = axis_of(op, axis, x.shape), x._layout.dtype
    out = library.result(site, x, dtype if function == "sort" else "int64", x.shape)
    order = axis_last(x.ndim, axis)
    uses = [
        library.reading("x", x, x._layout.permute(order)),
        library.filling(out, out._layout.permute(order)),
    ]
    library.submit(site, function, uses, dtype=dtype, **options)
    return out


@or_sharded("manipulation")
def cumulative_sum(
    x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Running sums, after a zero if `include_initial`. Integers sum in 64 bits unless `dtype` is given."""
    return accumulated(here("cumulative_sum"), x, axis, dtype, include_initial)


def require_axis(op: str, shape: tuple[int, ...], axis: Any) -> None:
    if axis is None and len(shape) > 1:
        raise UsageError(f"{op}: x is {shape}, so it needs axis=. To sum through it all, reshape it to -1")


def accumulated(
    site: str, x: Any, axis: Any, dtype: Any, include_initial: bool, carry: DenseTensor | None = None
) -> DenseTensor:
    """The sums go on from `carry`, which has size 1 along the axis."""
    op = op_of(site)
    x = checks.tensor(op, "x", x)
    require_axis(op, x.shape, axis)
    x = x if x.shape else reshaped(site, x, 1)
    axis, given = axis_of(op, 0 if axis is None else axis, x.shape), x._layout.dtype
    if dtype is None:
        dtype = given if given in FLOATS else "uint64" if given.startswith("u") else "int64"
    dtype = checks.dtype(op, dtype)
    sums = library.accumulator(dtype)
    # The worker widens as it goes, which saves a copy.
    if {given, dtype} & {*library.FOREIGN} or not np.can_cast(given, dtype):
        x = library.in_dtype(site, x, dtype)
        x = library.in_dtype(site, x, sums) if dtype in library.FOREIGN else x
    shape = resized(x.shape, axis, x.shape[axis] + bool(include_initial))
    out = library.result(site, x, sums, shape)
    uses = [library.reading("x", x), library.filling(out)]
    if carry is not None:
        uses.append(library.reading("carry", library.in_dtype(site, carry, sums)))
    library.submit(site, "cumulative_sum", uses, axis=axis)
    return library.in_dtype(site, out, dtype)
