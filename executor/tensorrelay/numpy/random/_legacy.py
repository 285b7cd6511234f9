"""NumPy's older names for a generator's methods, which are also the module's functions. As in CuPy, they
take `dtype=`."""

import copy
from collections.abc import Callable
from typing import Any

from tensorrelay.numpy._base import asarray
from tensorrelay.numpy.random._generator import Generator


def _with_dtype(method: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, dtype: Any = None, **kwargs: Any) -> Any:
        return asarray(method(*args, **kwargs), dtype)

    draw.__name__ = method.__name__
    return draw


class RandomState(Generator):
    def seed(self, seed: Any = None) -> None:
        self._seed(seed)

    def get_state(self) -> Any:
        """What `set_state` takes to go on from here."""
        return copy.deepcopy((self._seeds, self._draws))

    def set_state(self, state: Any) -> None:
        self._seeds, self._draws = copy.deepcopy(state)

    def rand(self, *shape: int, dtype: Any = float) -> Any:
        return self.random(shape, dtype)

    def randn(self, *shape: int, dtype: Any = float) -> Any:
        return self.standard_normal(shape, dtype)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        return self.integers(low, high, size, dtype)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = None) -> Any:
        return asarray(super().uniform(low, high, size), dtype)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = None) -> Any:
        return asarray(super().normal(loc, scale, size), dtype)

    random_sample = Generator.random


for _name in (
    "beta", "binomial", "chisquare", "dirichlet", "exponential", "f", "gamma", "geometric", "gumbel",
    "laplace", "logistic", "lognormal", "multivariate_normal", "negative_binomial", "pareto", "poisson",
    "power", "rayleigh", "standard_cauchy", "standard_t", "triangular", "weibull",
):  # fmt: skip
    setattr(RandomState, _name, _with_dtype(getattr(Generator, _name)))
