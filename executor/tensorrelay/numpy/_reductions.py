"""Reductions, and those that pass over NaN."""

import builtins
import math
from collections.abc import Callable
from typing import Any

from tensorrelay._ir.site import here
from tensorrelay._ops import checks, reductions
from tensorrelay.numpy import _math
from tensorrelay.numpy._base import arrays, asarray, inexact, into
from tensorrelay.numpy._host import asks_containers, takes_labels
from tensorrelay.numpy._indexing import where as choose
from tensorrelay.numpy._shapes import broadcast_to
from tensorrelay.numpy._ufunc import ufunc
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "all", "allclose", "amax", "amin", "any", "argmax", "argmin", "array_equal", "array_equiv",
    "count_nonzero", "max", "mean", "min", "nanargmax", "nanargmin", "nanmax", "nanmean", "nanmin", "nanprod",
    "nanstd", "nansum", "nanvar", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip


def _total(name: str, combiner: ufunc) -> Callable[..., Any]:
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if out is None and initial is None and where is True:
            return reductions.reduce(here(name), name, asarray(a), axis, keepdims, dtype)
        return combiner.reduce(a, axis, dtype, out, keepdims, initial, where)

    total.__name__ = name
    return asks_containers(total)


def _extreme(name: str, combiner: ufunc) -> Callable[..., Any]:
    def extreme(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if out is None and initial is None and where is True:
            return reductions.reduce(here(name), name, asarray(a), axis, keepdims)
        return combiner.reduce(a, axis, None, out, keepdims, initial, where)

    extreme.__name__ = name
    return asks_containers(extreme)


sum, prod = _total("sum", _math.add), _total("prod", _math.multiply)
min = amin = _extreme("min", _math.minimum)
max = amax = _extreme("max", _math.maximum)
any, all = _extreme("any", _math.logical_or), _extreme("all", _math.logical_and)


@asks_containers
def argmin(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return into("argmin", out, reductions.argmin(asarray(a), axis, keepdims=keepdims))


@asks_containers
def argmax(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return into("argmax", out, reductions.argmax(asarray(a), axis, keepdims=keepdims))


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return _math.subtract(
        max(x := asarray(a), axis, keepdims=keepdims), min(x, axis, keepdims=keepdims), out=out
    )


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return sum(asarray(a, bool), axis, keepdims=keepdims)


def _count(x: Any, axis: Any, mask: Any, keepdims: bool) -> Any:
    return count_nonzero(broadcast_to(asarray(mask, like=x), x.shape), axis, keepdims=keepdims)


@asks_containers
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    if where is True:
        return into("mean", out, reductions.reduce(here("mean"), "mean", asarray(a), axis, keepdims, dtype))
    x = inexact(asarray(a, dtype))
    wide = x.dtype if x.itemsize > 2 else "float32"
    total = sum(x, axis, wide, keepdims=keepdims, where=where)
    return into("mean", out, (total / _count(x, axis, where, keepdims)).astype(x.dtype))


_mean = mean
"""For `var` and `std`, which have a parameter of that name."""


def _spread(name: str, *, skips_nan: bool) -> Callable[..., Any]:
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float = 0,
    ) -> Any:
        x = asarray(a, dtype)
        if where is True and mean is None and not skips_nan:
            function = reductions.std if name == "std" else reductions.var
            return into(name, out, function(x, axis, correction=correction, ddof=ddof, keepdims=keepdims))
        x = inexact(x)
        mask = (x == x) & where if skips_nan else where
        centre = _mean(x, axis, keepdims=True, where=mask) if mean is None else mean
        squares = _math.abs(x - centre) ** 2
        freedom = _count(x, axis, mask, keepdims) - (ddof or correction)
        total = sum(squares, axis, "float64", keepdims=keepdims, where=mask)
        variance = choose(freedom > 0, total / freedom, math.nan).astype(squares.dtype)
        return into(name, out, _math.sqrt(variance) if name == "std" else variance)

    spread.__name__ = "nan" * skips_nan + name
    return spread if skips_nan else asks_containers(spread)


var, std = _spread("var", skips_nan=False), _spread("std", skips_nan=False)
nanvar, nanstd = _spread("var", skips_nan=True), _spread("std", skips_nan=True)


def without_nan(a: Any, value: float) -> Any:
    x = asarray(a)
    return x if x.dtype.kind in "biu" else choose(_math.isnan(x), value, x)


def nansum(a: Any, *args: Any, **kwargs: Any) -> Any:
    return sum(without_nan(a, 0), *args, **kwargs)


def nanprod(a: Any, *args: Any, **kwargs: Any) -> Any:
    return prod(without_nan(a, 1), *args, **kwargs)


def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    return mean(x := asarray(a), axis, dtype, out, keepdims, where=(x == x) & where)


def _nan_extreme(extreme: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def skipping(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        x = asarray(a)
        best = extreme(without_nan(x, worst), axis, None, keepdims, initial, where)
        if x.dtype.kind not in "biu" and initial is None:
            best = choose(all(_math.isnan(x), axis, keepdims=keepdims), math.nan, best)
        return into(skipping.__name__, out, best)

    skipping.__name__ = f"nan{extreme.__name__}"
    return skipping


nanmin, nanmax = _nan_extreme(min, math.inf), _nan_extreme(max, -math.inf)


def _nan_position(position: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def skipping(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        """It blocks, as a line that is all NaN is an error."""
        x = asarray(a)
        if x.dtype.kind not in "biu" and any(all(_math.isnan(x), axis)):
            raise UsageError(f"{skipping.__name__}: a line has nothing but NaN")
        return position(without_nan(x, worst), axis, out, keepdims=keepdims)

    skipping.__name__ = f"nan{position.__name__}"
    return skipping


nanargmin, nanargmax = _nan_position(argmin, math.inf), _nan_position(argmax, -math.inf)


# These three give Python's bool, and so block.


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(_math.isclose(a, b, rtol, atol, equal_nan).all())


@takes_labels(2)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    if a1 is None or a2 is None:
        return a1 is a2
    x, y = arrays(a1, a2)
    return x.shape == y.shape and bool(all((x == y) | (x != x) & (y != y) if equal_nan else x == y))


def array_equiv(a1: Any, a2: Any) -> bool:
    x, y = arrays(a1, a2)
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    return builtins.all(1 in pair or pair[0] == pair[1] for pair in pairs) and bool(all(x == y))


def axes_last(op: str, x: Any, axis: Any) -> Any:
    """With those axes, or with None all of them, as one at the end."""
    axes = checks.axes(op, axis, x.shape)
    kept = [at for at in range(x.ndim) if at not in axes]
    size = math.prod(x.shape[at] for at in axes)
    return x.transpose([*kept, *axes]).reshape([*(x.shape[at] for at in kept), size])
