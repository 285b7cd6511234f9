"""Padding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrelay._ops import checks
from tensorrelay.numpy import _creation, _indexing, _quantiles, _reductions
from tensorrelay.numpy._base import along, asarray
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy._shapes import broadcast_to
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import resized

__all__ = ["pad"]

_MIRRORS: dict[str, Callable[[Any, int], Any]] = {
    "edge": lambda at, size: np.clip(at, 0, size - 1),
    "wrap": lambda at, size: at % size,
    "symmetric": lambda at, size: np.minimum(at % (2 * size), ~at % (2 * size)),
    "reflect": lambda at, size: np.minimum(at % max(2 * size - 2, 1), -at % max(2 * size - 2, 1)),
}
"""For each mode that repeats elements, the position within the array of a position beyond it."""
_STATISTICS: dict[str, Callable[..., Any]] = {
    "maximum": _reductions.max,
    "minimum": _reductions.min,
    "mean": _reductions.mean,
    "median": _quantiles.median,
}
_OPTIONS: dict[str, tuple[str, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(("empty", "edge", "wrap"), ("", 0)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}
"""Each mode's one keyword, and its default."""


def pad(array: Any, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Any:
    x = asarray(array)
    if isinstance(pad_width, dict):
        given = {checks.axis("pad", axis, x.shape): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(x.ndim)]
    if mode not in _OPTIONS or kwargs.keys() - {_OPTIONS[mode][0]}:
        raise UsageError(f"pad: has no mode {mode!r}" + "".join(f" with {name}=" for name in kwargs))
    widths, values = (np.broadcast_to(each, (x.ndim, 2)) for each in (pad_width, kwargs.get(*_OPTIONS[mode])))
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


def _padding(x: Any, axis: int, places: Any, mode: str, option: Any) -> Any:
    """The elements at these places, all of which lie beyond one end."""
    size, shape = x.shape[axis], resized(x.shape, axis, len(places))
    if mode in ("constant", "empty") or not len(places):
        return _creation.full(shape, option if mode == "constant" else 0, x.dtype, like=x)
    if not size:
        raise UsageError(f"pad: axis {axis} is empty, so only a constant can extend it")
    if mode in _MIRRORS:
        sources = _MIRRORS[mode](places, size)
        if option == "odd":
            return _turned(x, axis, places, x.take(sources, axis), size - (mode == "reflect"))
        if len(sources) == 1:
            return x[along(axis, slice(sources[0], sources[0] + 1))]
        return x.take(sources, axis)
    if mode == "linear_ramp":
        edge = x[along(axis, 0 if places[0] < 0 else -1)]
        ramp = _creation.linspace(option, edge, len(places), endpoint=False, dtype=x.dtype, axis=axis)
        return ramp if places[0] < 0 else ramp[along(axis, slice(None, None, -1))]
    length = size if option is None else min(checks.integer("pad", "stat_length", option), size)
    if length < 0:
        raise UsageError(f"pad: stat_length must not be negative, got {length}")
    nearest = x[along(axis, slice(length) if places[0] < 0 else slice(size - length, None))]
    statistic = _STATISTICS[mode](nearest, axis, keepdims=True)
    return broadcast_to((statistic.round() if x.dtype.kind in "iu" else statistic).astype(x.dtype), shape)


def _turned(x: Any, axis: int, places: Any, mirrored: Any, period: int) -> Any:
    """An odd reflection turns the array about its end, and the next about the end of that, and so on."""
    if x.shape[axis] == 1:
        return mirrored
    first, last = x[along(axis, slice(1))], x[along(axis, slice(-1, None))]
    edge, other = (first, last) if places[0] < 0 else (last, first)
    distances = -places if places[0] < 0 else places - x.shape[axis] + 1
    turns = ((distances - 1) // period + 1).reshape(-1, *[1] * (x.ndim - axis - 1))
    values = _indexing.where(turns % 2 == 1, 2 * edge - mirrored, mirrored)
    further = _indexing.where(turns > 1, (turns // 2 * 2).astype(x.dtype) * (edge - other), 0)
    return (values + further).astype(x.dtype)
