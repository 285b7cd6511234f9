"""Differences, integrals and convolutions. On a split axis only edge rows move."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from tensorrelay._ir.site import here
from tensorrelay._ops import checks, scans, sliding
from tensorrelay.numpy import _creation, _math
from tensorrelay.numpy._base import along, arrays, asarray, inexact, is_number
from tensorrelay.numpy._indexing import where
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy._padding import pad
from tensorrelay.numpy._shapes import atleast_1d, broadcast_to
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import resized

__all__ = [
    "convolve", "correlate", "diff", "ediff1d", "gradient", "trapezoid", "unwrap",
]  # fmt: skip

_FEW_TAPS = 24
"""Up to this many, an op for each tap makes faster kernels than a sum over each window."""


def _cut(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[along(axis, slice(start, stop))]


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x = asarray(a)
    axis = checks.axis("diff", axis, x.shape)
    if n < 0:
        raise UsageError(f"diff: n must not be negative, got {n}")
    if n and (prepend is not None or append is not None):
        parts = arrays(*(each for each in (prepend, x, append) if each is not None))
        x = concatenate(
            [each if each.ndim else broadcast_to(each, resized(x.shape, axis, 1)) for each in parts], axis
        )
    for _ in range(n):
        x = (_math.not_equal if x.dtype == bool else _math.subtract)(
            _cut(x, axis, 1, None), _cut(x, axis, None, -1)
        )
    return x


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    steps = diff(asarray(ary).reshape(-1))
    return concatenate(
        [each for each in (to_begin, steps, to_end) if each is not None], None, dtype=steps.dtype
    )


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = inexact(asarray(f))
    axes = checks.axes("gradient", axis, x.shape)
    spacings = (varargs or (1.0,)) * (len(axes) if len(varargs) < 2 else 1)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise UsageError(f"gradient: takes one spacing or {len(axes)}, and an edge_order of 1 or 2")
    slopes = tuple(_slope(x, at, spacing, edge_order) for at, spacing in zip(axes, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(x: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    size = x.shape[axis]
    if size <= edge_order:
        raise UsageError(f"gradient: axis {axis} has {size} elements, and needs {edge_order + 1}")
    cut = functools.partial(_cut, x, axis)
    if is_number(spacing) or not (spacing := asarray(spacing, like=x)).ndim:
        inside = (cut(2, None) - cut(None, -2)) / (2 * spacing)
        gaps = [spacing] * 4
    else:
        if spacing.shape != (size,):
            raise UsageError(
                f"gradient: axis {axis} has {size} elements, and its coordinates are {spacing.shape}"
            )
        steps = diff(inexact(spacing)).reshape(-1, *[1] * (x.ndim - axis - 1))
        before, after = steps[:-1], steps[1:]
        inside = (cut(2, None) - cut(1, -1)) * before / after + (cut(1, -1) - cut(None, -2)) * after / before
        inside = inside / (before + after)
        gaps = [steps[:1], steps[1:2], steps[-1:], steps[-2:-1]]
    first, last = (cut(1, 2) - cut(0, 1)) / gaps[0], (cut(-1, None) - cut(-2, -1)) / gaps[2]
    if edge_order == 2:  # The slope of a parabola through three points changes evenly.
        first = first + (first - (cut(2, 3) - cut(1, 2)) / gaps[1]) * (gaps[0] / (gaps[0] + gaps[1]))
        last = last + (last - (cut(-2, -1) - cut(-3, -2)) / gaps[3]) * (gaps[2] / (gaps[2] + gaps[3]))
    slope = _creation.empty_like(x)
    for ends, values in (((0, 1), first), ((1, -1), inside), ((-1, None), last)):
        _cut(slope, axis, *ends)[...] = values
    return slope


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = asarray(y, like=x)
    axis = checks.axis("trapezoid", axis, y.shape)
    if x is not None:
        x = asarray(x, like=y)
        dx = diff(x).reshape(-1, *[1] * (y.ndim - axis - 1)) if x.ndim == 1 else diff(x, axis=axis)
    return (dx * (_cut(y, axis, 1, None) + _cut(y, axis, None, -1)) / 2.0).sum(axis)


def unwrap(p: Any, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi) -> Any:
    x = asarray(p)
    axis, half = checks.axis("unwrap", axis, x.shape), period / 2
    steps = diff(x, axis=axis)
    wrapped = (steps + half) % period - half
    wrapped = where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    return (x + scans.cumulative_sum(jumps, axis, include_initial=True)).astype(
        np.result_type(x.dtype, period)
    )


def _sequences(op: str, a: Any, v: Any, mode: str) -> list[Any]:
    given = atleast_1d(a, v)
    if any(x.ndim > 1 or not x.size for x in given) or mode not in ("full", "same", "valid"):
        raise UsageError(
            f'{op}: needs two vectors that are not empty, and a mode of "full", "same" or "valid"'
        )
    return [asarray(x, np.result_type(given[0].dtype, given[1].dtype)) for x in given]


def _convolved(x: Any, taps: Any, mode: str, lead: int) -> Any:
    """The taps are the fewer. `lead` is where "same" starts within "full"."""
    size, count = len(x), len(taps)
    start, stop = {"full": (0, size + count - 1), "same": (lead, lead + size), "valid": (count - 1, size)}[
        mode
    ]
    if count > _FEW_TAPS:
        cuts = sorted({start, count - 1, size, stop})
        return concatenate([_window_sums(x, taps[::-1].copy(), *ends) for ends in itertools.pairwise(cuts)])
    padded = pad(x, count - 1) if mode != "valid" else x
    offset = 0 if mode == "valid" else count - 1
    # No tap meets the padding, as zero times an infinite one would be NaN.
    steps = _creation.arange(start, stop, like=x)
    terms = (padded[offset + start - at : offset + stop - at] * taps[at] for at in range(count))
    if mode != "valid" and x.dtype.kind not in "biu":
        terms = (where((steps >= at) & (steps < size + at), term, 0) for at, term in enumerate(terms))
    return functools.reduce(_math.add, terms)


def _window_sums(x: Any, weights: Any, start: int, stop: int) -> Any:
    """That part of the full convolution, as one fused reduction."""
    size, count = len(x), len(weights)
    first = start - count + 1
    widths = max(-first, 0), max(stop - size, 0)
    part = x[max(first, 0) : stop]
    padded = pad(part, widths) if any(widths) else part
    windows = sliding.windows(here("convolve"), padded, (0,), (count,))
    # No matrix is given a name, since one that is held would be stored.
    if not any(widths) or x.dtype.kind in "biu":
        return (windows * weights).sum(1, x.dtype)
    # Zero times an infinite tap would be NaN.
    is_inside = sliding.windows(
        here("convolve"), pad(_creation.ones_like(part, bool), widths), (0,), (count,)
    )
    return where(is_inside, windows * weights, 0).sum(1)


def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    taps, x = sorted(_sequences("convolve", v, a, mode), key=len)
    return _convolved(x, taps, mode, (len(taps) - 1) // 2)


def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    x, y = _sequences("correlate", a, v, mode)
    y = y[::-1].conj()
    return (
        _convolved(x, y, mode, (len(y) - 1) // 2) if len(x) >= len(y) else _convolved(y, x, mode, len(x) // 2)
    )
