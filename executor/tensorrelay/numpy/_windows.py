"""The window functions of signal processing."""

import math
from collections.abc import Callable
from typing import Any

from tensorrelay.numpy._base import asarray, inexact, scalar_if_0d
from tensorrelay.numpy._creation import arange, ones
from tensorrelay.numpy._math import cos, cosh, sqrt

__all__ = ["bartlett", "blackman", "hamming", "hanning", "i0", "kaiser"]

_NODES = 64
"""Of the midpoint rule for `i0`, which then has float64's accuracy up to where the result overflows."""


def _window(name: str, shape: Callable[[Any], Any]) -> Callable[[int], Any]:
    """`shape` takes positions from -1 to 1."""

    def window(M: int) -> Any:
        return ones(max(M, 0)) if M < 2 else shape(arange(1 - M, M, 2) / (M - 1))

    window.__name__ = name
    return window


hanning = _window("hanning", lambda t: 0.5 + 0.5 * cos(math.pi * t))
hamming = _window("hamming", lambda t: 0.54 + 0.46 * cos(math.pi * t))
blackman = _window("blackman", lambda t: 0.42 + 0.5 * cos(math.pi * t) + 0.08 * cos(2 * math.pi * t))
bartlett = _window("bartlett", lambda t: 1 - abs(t))


def kaiser(M: int, beta: float) -> Any:
    return _window("kaiser", lambda t: i0(beta * sqrt(1 - t * t)) / i0(asarray(beta, "float64", like=t)))(M)


def i0(x: Any) -> Any:
    """The modified Bessel function, as the mean of cosh(x cos t) over a quarter turn."""
    x = inexact(asarray(x))
    cosines = cos((arange(_NODES, like=x) + 0.5) * (math.pi / 2 / _NODES))
    return scalar_if_0d((cosh(x[..., None] * cosines) / _NODES).sum(-1).astype(x.dtype))
