"""Counting into bins. Each worker counts its own values, and only the counts travel.

A call blocks where it needs the values' range, or has to check edges that are a tensor.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import blocking, checks, indexing, manipulation
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy import _creation, _math
from tensorrelay.numpy._base import arrays, asarray, inexact
from tensorrelay.numpy._indexing import where
from tensorrelay.numpy._joining import stack
from tensorrelay.numpy._quantiles import percentile
from tensorrelay.numpy._sorting import searchsorted
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["bincount", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    """It blocks, as the largest value decides the length. `tr.bincount` with a `minlength` does not."""
    values = asarray(x, "int64" if isinstance(x, list | tuple) and not x else None, like=weights)
    if (least := checks.integer("bincount", "minlength", minlength)) < 0:
        raise UsageError(f"bincount: minlength cannot be negative, got {least}")
    return indexing.bincount(values, weights, max(indexing.bins_for(here("bincount"), values), least))


class _Bins(NamedTuple):
    edges: Any
    locate: Callable[[], Any]
    """Gives each value's bin, or for a value that has none the number of bins."""


def _outer_edges(op: str, x: Any, range: Any) -> tuple[Any, Any]:
    if range is None:
        range = blocking.read(here(op), stack([x.min(), x.max()])) if x.size else (0, 1)
    first, last = (np.asarray(end)[()] if isinstance(end, Tensor) else end for end in range)
    if not (math.isfinite(first) and math.isfinite(last) and first <= last):
        raise UsageError(f"{op}: the range must be finite and must not fall, got [{first}, {last}]")
    return (first - 0.5, last + 0.5) if first == last else (first, last)


def _equal_bins(op: str, x: Any, count: int, first: Any, last: Any, *, like_x: bool) -> _Bins:
    """NumPy spaces the edges in the ends' dtype. With `like_x`, it then rounds them to suit the values."""
    if count < 1:
        raise UsageError(f"{op}: needs one bin or more, got {count}")
    spacing = np.result_type(first, last, 1.0)
    dtype = np.result_type(first, last, x.dtype, 1.0) if like_x else spacing
    start, stop = spacing.type(first), spacing.type(last)
    step = (stop - start) / count
    if step < np.spacing(max(abs(dtype.type(start)), abs(dtype.type(stop)))):
        raise UsageError(f"{op}: {dtype} cannot tell {count} bins apart in [{first}, {last}]")

    def edge(at: Any) -> Any:
        return (at.astype(spacing) * step + start).astype(dtype)

    def locate() -> Any:
        # Rounding can put the guess one bin out, so the edges themselves decide. All of this is one kernel.
        is_inside = (x >= dtype.type(start)) & (x <= dtype.type(stop))
        guess = (asarray(x, "float64") - float(start)) * (count / (float(stop) - float(start)))
        guess = _math.floor(where(is_inside, guess, 0))
        at = guess - (x < edge(guess)) + (x >= edge(guess + 1))
        return where(is_inside, _math.clip(at, 0, count - 1), count).astype(
            "int32" if count < 1 << 31 else "int64"
        )

    steps = _creation.arange(count + 1, like=x)
    return _Bins(where(steps == count, dtype.type(stop), edge(steps)), locate)


def _given_bins(op: str, x: Any, bins: Any) -> _Bins:
    given: Any = manipulation.tensor_or_host(op, bins)
    if given.ndim != 1 or not given.size or (given[1:] < given[:-1]).any():
        raise UsageError(f"{op}: bins must be a number, or a vector of edges that do not fall")
    edges, count = asarray(given, like=x), len(given) - 1

    def locate() -> Any:
        at = where(x == edges[-1], count, searchsorted(edges, x, "right")) - 1
        return where(at < 0, count, at)

    return _Bins(edges, locate)


def _bins(op: str, x: Any, bins: Any, range: Any, *, like_x: bool) -> _Bins:
    if x.dtype.kind == "c":
        raise Unsupported(f"{op}: complex numbers have no bins")
    x = x.astype("uint8") if x.dtype == bool else x
    if isinstance(bins, str) and like_x:
        first, last = _outer_edges(op, x, range)
        inside = x if range is None else x[(x >= first) & (x <= last)]
        width = _width(op, bins, inside, (first, last))
        width = max(width, 1) if width and x.dtype.kind in "iu" else width
        count = math.ceil((float(last) - float(first)) / width) if width else 1
        return _equal_bins(op, x, count, first, last, like_x=True)
    if np.ndim(bins):
        return _given_bins(op, x, bins)
    return _equal_bins(op, x, checks.integer(op, "bins", bins), *_outer_edges(op, x, range), like_x=like_x)


def _width(op: str, rule: str, x: Any, ends: tuple[Any, Any]) -> float:
    """Of a bin, by one of NumPy's estimators. It is 0 where one bin will do."""
    n: int = x.size
    span = float(x.max()) - float(x.min()) if n else 0

    def by_quartiles() -> float:
        low, high = percentile(x, [25, 75]).tolist()
        return float(2 * (high - low) * n ** (-1 / 3))

    def by_skew() -> float:
        if n < 3:
            return 0
        skew = float((((inexact(x) - x.mean()) / x.std()) ** 3).mean())
        return span / (
            1 + math.log2(n) + math.log2(1 + abs(skew) / math.sqrt(6 * (n - 2) / (n + 1) / (n + 3)))
        )

    def risk(count: int) -> float:
        shares = histogram(x, count, ends)[0] / n
        return (2 - (n + 1) * float((shares * shares).sum())) / (span / count)

    rules: dict[str, Callable[[], float]] = {
        "auto": lambda: min(max(by_quartiles(), rules["sqrt"]() / 2), rules["sturges"]()),
        "doane": by_skew,
        "fd": by_quartiles,
        "rice": lambda: span / (2 * n ** (1 / 3)),
        "scott": lambda: (24 * math.sqrt(math.pi) / n) ** (1 / 3) * float(x.std()),
        "sqrt": lambda: span / math.sqrt(n),
        "stone": lambda: span / min(range(1, max(100, math.isqrt(n)) + 1), key=risk),
        "sturges": lambda: span / (math.log2(n) + 1),
    }
    if rule not in rules:
        raise UsageError(f"{op}: bins must be one of {', '.join(rules)}, got {rule!r}")
    return rules[rule]() if span else 0


def _totals(op: str, at: Any, count: int, weights: Any) -> Any:
    """For `count` bins, without the one more that takes what lies outside."""
    if weights is None:
        return indexing.bincount(at, minlength=count + 1)[:-1]
    if weights.shape != at.shape:
        raise UsageError(f"{op}: needs a weight for each of the {len(at)} values, got shape {weights.shape}")
    wide = np.result_type(weights.dtype, "float64") if weights.dtype.kind in "fc" else weights.dtype
    return asarray(
        indexing.scatter_add(_creation.zeros(count + 1, wide, like=at), at, weights)[:-1], weights.dtype
    )


def _flat(op: str, a: Any, bins: Any, weights: Any) -> tuple[Any, Any]:
    x = asarray(a, like=weights)
    if weights is None:
        return x.reshape(-1), None
    if isinstance(bins, str):
        raise Unsupported(f"{op}: the estimator {bins!r} takes no weights")
    if (given := asarray(weights, like=x)).shape != x.shape:
        raise UsageError(f"{op}: a is {x.shape} and weights is {given.shape}; they must agree")
    return x.reshape(-1), given.reshape(-1)


def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    op = "histogram_bin_edges"
    return _bins(op, _flat(op, a, bins, weights)[0], bins, range, like_x=True).edges


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Any, Any]:
    x, weights = _flat("histogram", a, bins, weights)
    edges, locate = _bins("histogram", x, bins, range, like_x=True)
    totals = _totals("histogram", locate(), len(edges) - 1, weights)
    return totals / (edges[1:] - edges[:-1]).astype("float64") / totals.sum() if density else totals, edges


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Any, list[Any]]:
    op = "histogramdd"
    if isinstance(sample, Tensor | np.ndarray):
        table = asarray(sample)
        columns = [table] if table.ndim == 1 else [*table.T]
    else:
        columns = arrays(*sample) if np.ndim(sample[0]) else [asarray(sample)]
    each = bins if isinstance(bins, list | tuple) or np.ndim(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else range
    if len({len(columns), len(each), len(ranges)}) > 1 or {x.shape for x in columns} != {(columns[0].size,)}:
        raise UsageError(
            f"{op}: needs vectors of one length, and bins and a range for each of the {len(columns)}"
        )
    dtype = np.result_type(*(x.dtype for x in columns))
    axes = [
        _bins(op, asarray(x, dtype), *own, like_x=False)
        for x, *own in zip(columns, each, ranges, strict=True)
    ]
    shape = [len(axis.edges) - 1 for axis in axes]
    flat, is_inside = 0, True
    for axis, count in zip(axes, shape, strict=True):
        at = asarray(axis.locate(), "int64")
        flat, is_inside = flat * count + at, is_inside & (at < count)
    weights = None if weights is None else asarray(weights, "float64", like=columns[0])
    totals = _totals(op, where(is_inside, flat, math.prod(shape)), math.prod(shape), weights)
    totals, edges = totals.astype("float64").reshape(shape), [axis.edges for axis in axes]
    if density:
        widths = _creation.meshgrid(*(own[1:] - own[:-1] for own in edges), indexing="ij", sparse=True)
        totals = functools.reduce(_math.divide, widths, totals) / totals.sum()
    return totals, edges


def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Any, Any, Any]:
    is_shared = (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) != 2
    totals, edges = histogramdd(arrays(x, y), [bins, bins] if is_shared else bins, range, density, weights)
    return totals, edges[0], edges[1]
