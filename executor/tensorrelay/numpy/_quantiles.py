"""Medians and quantiles.

The ranks follow from `q` and from each line's count of values. Both are on the host, unless `q` is a tensor
or NaNs are left out. So the formulas use NumPy's names, which take either.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, manipulation, reductions, selection
from tensorrelay.numpy import _creation, _math
from tensorrelay.numpy._base import asarray, inexact, into
from tensorrelay.numpy._indexing import take_along_axis, where
from tensorrelay.numpy._reductions import axes_last
from tensorrelay.numpy._scans import cumsum
from tensorrelay.numpy._shapes import broadcast_to, moveaxis
from tensorrelay.numpy._sorting import argsort
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]


def _plotting(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    """Hyndman and Fan's continuous methods."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _halfway(place: Any) -> Any:
    return (np.floor(place) + np.ceil(place)) / 2


_PICKING: dict[str, Callable[[Any, Any], Any]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
"""For each method that gives one of the values, its rank among `n`."""
_BLENDING: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: _halfway((n - 1) * q),
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q - 1) + 1) / 2,
    "interpolated_inverted_cdf": _plotting(0, 1),
    "hazen": _plotting(0.5, 0.5),
    "weibull": _plotting(0, 0),
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
}
"""For each other method, its place between the ranks."""


def _count(lines: Any, skips_nan: bool) -> Any:
    return (
        (lines == lines).sum(-1, keepdims=True)
        if skips_nan and lines.dtype.kind not in "biu"
        else lines.shape[-1]
    )


def _at_ranks(op: str, lines: Any, count: Any, *wanted: Any) -> list[Any]:
    """The values at each array of ranks, which are whole numbers and are clipped to the count."""
    ranks = np.maximum(np.minimum(np.concatenate(wanted, -1), count - 1), 0).astype("int64")
    values, each = (
        selection.order_statistics(here(op), lines, asarray(ranks, like=lines)),
        wanted[0].shape[-1],
    )
    return [values[..., at * each : (at + 1) * each] for at in range(len(wanted))]


def _lines(op: str, x: Any, axis: Any) -> Any:
    """An empty line is like one that holds a NaN."""
    lines = axes_last(op, x, axis)
    return (
        lines
        if lines.shape[-1]
        else _creation.full((*lines.shape[:-1], 1), math.nan, inexact(x).dtype, like=x)
    )


def _passing_nan(lines: Any, values: Any, skips_nan: bool) -> Any:
    if skips_nan or lines.dtype.kind in "biu":
        return values
    return where(_math.isnan(lines).any(-1, keepdims=True), math.nan, values)


def _median(op: str, *, skips_nan: bool) -> Callable[..., Any]:
    def middle(
        a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Any:
        lines = _lines(op, x := asarray(a), axis)
        count = _count(lines, skips_nan) + np.zeros(1, np.int64)
        low, high = map(inexact, _at_ranks(op, lines, count, (count - 1) // 2, count // 2))
        wide = low._spec.dtype.accumulator
        mean = where(count % 2 == 1, low, ((asarray(low, wide) + high) / 2).astype(low.dtype))
        shape = reductions.reduced_shape(x.shape, checks.axes(op, axis, x.shape), keepdims)
        return into(op, out, _passing_nan(lines, mean, skips_nan).reshape(shape, copy=True), "unsafe")

    middle.__name__ = op
    return middle


def _blended(op: str, lines: Any, count: Any, place: Any, dtype: Any) -> Any:
    below = np.floor(place)
    low, high = (asarray(each, dtype) for each in _at_ranks(op, lines, count, below, below + 1))
    share = asarray(place - below, like=lines)
    # Measuring from the nearer end keeps the result between the two.
    rise, own, rest = high - low, share.astype(dtype), (1 - share).astype(dtype)
    return where(share < 0.5, low + rise * own, high - rise * rest)


def _weighted(op: str, x: Any, axis: Any, q: Any, weights: Any, skips_nan: bool) -> Any:
    """It blocks, to check the weights."""
    lines, given = axes_last(op, x, axis), asarray(weights, "float64", like=x)
    if given.shape == x.shape:
        given = axes_last(op, given, axis)
    elif axis is not None and given.shape == tuple(x.shape[at] for at in checks.axes(op, axis, x.shape)):
        given = broadcast_to(given.reshape(-1), lines.shape)
    else:
        raise UsageError(f"{op}: weights of shape {given.shape} suit neither {x.shape} nor its axis {axis}")
    if not ((given >= 0).all() & _math.isfinite(given).all() & (given > 0).any(-1).all()):
        raise UsageError(f"{op}: weights must be finite, not negative, and not all 0")
    order = argsort(lines)
    shares = cumsum(take_along_axis(where(lines == lines, given, 0) if skips_nan else given, order), -1)
    shares = (shares / shares[..., -1:]).astype(q.dtype if q.dtype.kind == "f" else "float64")[..., None, :]
    ranks = ((shares < q[:, None]) | (shares == 0)).sum(-1)
    return take_along_axis(lines, take_along_axis(order, _math.minimum(ranks, lines.shape[-1] - 1)))


def _quantile(op: str, whole: int, *, skips_nan: bool) -> Callable[..., Any]:
    def cut(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Any = None,
    ) -> Any:
        """If `q` is a tensor it blocks, to check it."""
        x = asarray(a, like=q)
        given: Any = manipulation.tensor_or_host(op, q)
        if "c" in (x.dtype.kind, given.dtype.kind):
            raise Unsupported(f"{op}: takes real numbers, got {x.dtype} and q of {given.dtype}")
        if not ((given >= 0) & (given <= whole)).all():
            raise UsageError(f"{op}: q must be from 0 to {whole}")
        if method not in (methods := ("inverted_cdf",) if weights is not None else (*_BLENDING, *_PICKING)):
            raise UsageError(f"{op}: method must be {' or '.join(methods)} here, got {method!r}")
        lines, shares = _lines(op, x, axis), (given if whole == 1 else given / whole).reshape(-1)
        if weights is not None:
            values = _weighted(op, x, axis, shares, weights, skips_nan)
        elif method in _PICKING or (method == "linear" and shares.dtype.kind != "f"):
            count = _count(lines, skips_nan)
            (values,) = _at_ranks(
                op, lines, count, _PICKING.get(method, _PICKING["lower"])(count, shares.astype("float64"))
            )
        else:
            count, dtype = (
                _count(lines, skips_nan),
                np.result_type(x.dtype, 1.0 if type(q) in (int, float) else shares.dtype, 1.0),
            )
            values = _blended(op, lines, count, _BLENDING[method](count, shares.astype("float64")), dtype)
        shape = reductions.reduced_shape(x.shape, checks.axes(op, axis, x.shape), keepdims)
        values = moveaxis(_passing_nan(lines, values, skips_nan), -1, 0)
        return into(op, out, values.reshape((*given.shape, *shape), copy=True), "unsafe")

    cut.__name__ = op
    return cut


median, nanmedian = _median("median", skips_nan=False), _median("nanmedian", skips_nan=True)
quantile, nanquantile = _quantile("quantile", 1, skips_nan=False), _quantile("nanquantile", 1, skips_nan=True)
percentile = _quantile("percentile", 100, skips_nan=False)
nanpercentile = _quantile("nanpercentile", 100, skips_nan=True)
