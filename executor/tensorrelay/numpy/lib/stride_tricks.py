"""Sliding windows."""

from typing import Any

import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ops import checks
from tensorrelay.numpy._base import along, asarray
from tensorrelay.numpy._joining import stack
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["sliding_window_view"]


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Any:
    """A copy, as a window may span two workers. On a split axis only edge rows move."""
    op, windows = "sliding_window_view", asarray(x)
    widths, shape = layouts.extents(op, window_shape), windows.shape
    given = range(len(shape)) if axis is None else np.atleast_1d(axis).tolist()
    if len(given) != len(widths):
        raise UsageError(f"{op}: needs a width for each of {len(given)} axes, got {widths}")
    for at, width in zip((checks.axis(op, each, shape) for each in given), widths, strict=True):
        if not 0 < width <= (size := windows.shape[at]):
            raise UsageError(f"{op}: a window of {width} does not fit axis {at}, of size {size}")
        count = size - width + 1
        windows = stack([windows[along(at, slice(start, start + count))] for start in range(width)], -1)
    return windows
