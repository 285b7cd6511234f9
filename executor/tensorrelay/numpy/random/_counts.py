"""Poisson and binomial counts with arrays of parameters, in a time that does not depend on those.

Small means are drawn by inversion, and others by Hörmann's transformed rejection (PTRS and BTRS, 1993). The
calls block, to learn how many elements are left.
"""

import math
from collections.abc import Callable
from typing import Any

from tensorrelay.numpy._base import asarray
from tensorrelay.numpy._creation import zeros
from tensorrelay.numpy._indexing import where
from tensorrelay.numpy._math import exp, floor, log, log1p, minimum, sqrt
from tensorrelay.numpy._shapes import broadcast_to
from tensorrelay.numpy.random._source import Source

_LARGE = 10
"""The least mean for which the rejection's constants hold."""
_STEPS = 48
"""With a smaller mean, a count beyond this has a chance of under 1e-17."""

_Draw = Callable[..., Any]


def poisson(source: Source, lam: Any) -> Any:
    return _by_mean(source, lam, _small_poisson, _large_poisson, lam)


def binomial(source: Source, n: Any, p: Any) -> Any:
    """`p` is at most a half."""
    return _by_mean(source, n * p, _small_binomial, _large_binomial, n, p)


def _by_mean(source: Source, mean: Any, small: _Draw, large: _Draw, *given: Any) -> Any:
    mean, *parameters = (
        broadcast_to(asarray(each, "float64", like=mean), source.shape).reshape(-1) for each in (mean, *given)
    )
    counts = zeros(len(mean), "int64", like=mean)
    for chosen, draw in ((mean > 0) & (mean < _LARGE), small), (mean >= _LARGE, large):
        _fill(source, counts, chosen, draw, *parameters)
    return counts.reshape(source.shape)


def _fill(source: Source, counts: Any, chosen: Any, draw: _Draw, *parameters: Any) -> Any:
    if len(first := parameters[0][chosen]):
        counts[chosen] = draw(source.resized(first), first, *(each[chosen] for each in parameters[1:]))
    return counts


def _inverted(source: Source, of_zero: Any, ratio: Callable[[int], Any]) -> Any:
    """`ratio` gives the chance of k over that of k + 1."""
    # One running value fuses best. It is what is left of the uniform number, in units of the chance of k,
    # and once that is used up it counts the remaining steps below zero.
    left = source.uniform() / of_zero
    for k in range(_STEPS):
        left = where(left >= 1, (left - 1) * ratio(k), minimum(left, 0) - 1)
    return where(left < 0, _STEPS + left, _STEPS)


def _small_poisson(source: Source, lam: Any) -> Any:
    inverse = 1 / lam
    return _inverted(source, exp(-lam), lambda k: inverse * (k + 1.0))


def _small_binomial(source: Source, n: Any, p: Any) -> Any:
    odds = (1 - p) / p
    return minimum(_inverted(source, exp(n * log1p(-p)), lambda k: odds * (k + 1.0) / (n - k)), n)


def _proposed(source: Source, a: Any, b: Any, centre: Any, scale: Any) -> tuple[Any, Any]:
    """A count, and the logarithm of a uniform height under the envelope there."""
    u = source.inside() - 0.5
    margin = 0.5 - abs(u)
    return floor((2 * a / margin + b) * u + centre), log(
        source.inside() * scale / (a / (margin * margin) + b)
    )


def _stirling_error(k: Any) -> Any:
    """What log(k!) has beyond (k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2."""
    square = (inverse := 1 / (k + 1)) * inverse
    return (1 / 12 - (1 / 360 - square / 1260) * square) * inverse


def _log_rise(start: Any, steps: Any) -> Any:
    """log((start + steps)! / start!), without the cancellation of two large logarithms."""
    end = start + steps
    errors = _stirling_error(end) - _stirling_error(start)
    return (end + 0.5) * log1p(steps / (start + 1)) + steps * (log(start + 1) - 1) + errors


def _large_poisson(source: Source, lam: Any) -> Any:
    b = 0.931 + 2.53 * sqrt(lam)
    k, height = _proposed(source, 0.02483 * b - 0.059, b, lam + 0.43, 1.1239 + 1.1328 / (b - 3.4))
    beyond = k - lam + 1
    chance = beyond - k * log1p(beyond / lam) - log(math.tau * (k + 1)) / 2 - _stirling_error(k)
    return _fill(source, k, (k < 0) | (height > chance), _large_poisson, lam)


def _large_binomial(source: Source, n: Any, p: Any) -> Any:
    spread, mode = sqrt(n * p * (1 - p)), floor((n + 1) * p)
    b = 1.15 + 2.53 * spread
    k, height = _proposed(source, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, (2.83 + 5.1 / b) * spread)
    over_mode = (k - mode) * log(p / (1 - p)) - _log_rise(mode, k - mode) - _log_rise(n - mode, mode - k)
    return _fill(source, k, (k < 0) | (k > n) | (height > over_mode), _large_binomial, n, p)
