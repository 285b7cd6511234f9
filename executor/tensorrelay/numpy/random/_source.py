"""The ways to draw that every distribution is made of. Each call takes the next numbers of one stream."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, placing, sequences
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.sequences import Draws
from tensorrelay.numpy._base import asarray, is_number, stream_of
from tensorrelay.numpy._creation import arange
from tensorrelay.numpy._indexing import where
from tensorrelay.numpy._math import log, sqrt
from tensorrelay_workers.protocol.errors import UsageError

GAMMA_ROUNDS = 10
"""A round is accepted with a chance of over 0.95, so an element fails them all with one of under 1e-13."""
_LOW_HALF = (1 << 32) - 1
_WINDOW = 9
"""Standard deviations below its mean, beyond which a count has no chance that a float64 would show."""


class Source:
    """For one call, whose parameters broadcast to its size. A number among them stays one."""

    def __init__(self, draws: Draws, op: str, size: Any, like: Any = None, /, **given: Any) -> None:
        stream, site = stream_of(like, *given.values()), here(op)
        stream.refuse_in_capture(site, "each iteration would draw the same numbers. Draw between replays")
        self._draws, self._op, self._given = draws, op, given
        beside = next((each for each in given.values() if isinstance(each, Tensor)), None)
        self.values = [each if is_number(each) else asarray(each, like=beside) for each in given.values()]
        shapes = [getattr(each, "shape", ()) for each in self.values]
        self.shape = (
            layouts.broadcast_shapes(op, [(), *shapes]) if size is None else layouts.extents(op, size)
        )
        if not all(layouts.broadcasts(shape, self.shape) for shape in shapes):
            raise UsageError(f"{op}: size is {self.shape}, which parameters of {shapes} do not broadcast to")
        self._target = sequences.Target(stream, site, self.shape, placing.automatic(stream, self.shape, 8))

    def resized(self, like: Any) -> "Source":
        """For a part of the same call, in the shape of a tensor."""
        return Source(self._draws, self._op, like.shape, like)

    def require(self, name: str, least: float = 0, most: float = math.inf, *, is_open: bool = False) -> None:
        """Checks a parameter, unless it is a tensor: that would block, and a bad one gives NaN."""
        if not isinstance(value := self._given[name], Tensor):
            host = np.asarray(value)
            if not np.all((host > least if is_open else host >= least) & (host <= most)):
                interval = f"{'(' if is_open else '['}{least}, {most}]"
                raise UsageError(f"{self._op}: {name} must be in {interval}, got {value!r:.80}")

    def bits(self) -> Any:
        return sequences.random_bits(self._target, next(self._draws))

    def uniform(self, dtype: Any = "float64") -> Any:
        """In [0, 1)."""
        name = self._float(dtype)
        below_one = float(np.nextafter(*np.array([1, 0], name.numpy)))
        return sequences.uniform(self._target, name, next(self._draws), 0.0, 1.0, 0.0, below_one)

    def inside(self) -> Any:
        """In (0, 1), for a logarithm."""
        least, greatest = 2.0**-54, 1 - 2.0**-53
        return sequences.uniform(
            self._target, self._float("float64"), next(self._draws), 0.0, 1.0, least, greatest
        )

    def normal(self, dtype: Any = "float64") -> Any:
        return sequences.normal(self._target, self._float(dtype), next(self._draws), 0.0, 1.0)

    def _float(self, dtype: Any) -> Any:
        if not (name := checks.dtype(self._op, dtype)).is_float:
            raise UsageError(f"{self._op}: dtype must be a float dtype, got {name}")
        return name

    def exponential(self) -> Any:
        return -log(self.inside())

    def below(self, count: Any) -> Any:
        """As uint64, from 0 up to a count that is a uint64 tensor or a number of at most 2**64."""
        if is_number(count) and count == 1 << 64:
            return self.bits()
        if is_number(count) and count <= _LOW_HALF:
            bits = self.bits()
            return ((bits >> 32) * count + ((bits & _LOW_HALF) * count >> 32)) >> 32
        # With 64 random bits alone, some values of a large range would come twice as often as others.
        high, carried = self.bits(), _high_product(self.bits(), count)
        return _high_product(high, count) + (high * count + carried < carried)

    def gamma(self, shape: Any) -> Any:
        """By Marsaglia and Tsang's squeeze, with a fixed number of rounds so that nothing waits."""
        is_small = shape < 1
        centre = result = shape + is_small - 1 / 3
        for _ in range(GAMMA_ROUNDS):
            result = self._gamma_round(centre, result)
        if is_number(shape) and not is_small:
            return result
        power = math.inf if is_number(shape) and not shape else is_small / shape
        return result * self.inside() ** power

    def _gamma_round(self, centre: Any, otherwise: Any) -> Any:
        z = self.normal()
        root = 1 + z / sqrt(9 * centre)
        cube = root * root * root
        return where(
            log(self.inside()) < z * z / 2 + centre * (1 - cube + log(cube)), centre * cube, otherwise
        )

    def count(self, mean: float, variance: float, ratio: Callable[[Any], Any], reach: int = _WINDOW) -> Any:
        """By inversion of one table. `ratio` gives the chance of k + 1 over that of k, and `reach` is how
        many standard deviations above the mean may have any."""
        first, u = max(math.floor(mean - _WINDOW * math.sqrt(variance)), 0), self.uniform()
        width = math.ceil((_WINDOW + reach) * math.sqrt(variance)) + 4 * reach
        totals = ratio(arange(width, like=u) + float(first)).cumprod().cumsum() + 1
        wanted = u * totals[-1]
        return totals.searchsorted(wanted, "right") + (wanted >= 1) + first


def _high_product(x: Any, y: Any) -> Any:
    """The upper 64 bits of the product of two uint64."""
    (a, b), (c, d) = ((each >> 32, each & _LOW_HALF) for each in (x, y))
    middle = a * d + (b * d >> 32)
    return a * c + (middle >> 32) + ((b * c + (middle & _LOW_HALF)) >> 32)
