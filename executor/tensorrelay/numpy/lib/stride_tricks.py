"""Sliding windows."""

from typing import Any, NoReturn

import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, sliding
from tensorrelay.numpy._base import asarray
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["sliding_window_view"]


def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    """A view. Windows that overlap, or that slide along a split axis, cannot be written."""
    op, x = "sliding_window_view", asarray(x)
    widths, shape = layouts.extents(op, window_shape), [*x.shape]
    given = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()
    if len(given) != len(widths):
        raise UsageError(f"{op}: needs a width for each of {len(given)} axes, got {widths}")
    axes = tuple(checks.axis(op, each, x.shape) for each in given)
    for at, width in zip(axes, widths, strict=True):
        if not 0 < width <= shape[at]:
            raise UsageError(f"{op}: a window of {width} does not fit axis {at}, of size {shape[at]}")
        shape[at] -= width - 1
    layouts.require_sane(op, (*shape, *widths), x._spec.dtype)
    return sliding.windows(here(op), x, axes, widths)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"tensorrelay.numpy.lib.stride_tricks has no {name}. An array may lie on several workers, so slice "
        "sliding_window_view(x, width)[::step], or use broadcast_to, in place of giving strides"
    )
