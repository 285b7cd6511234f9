"""NumPy's older names for a generator's methods, which are also the module's functions."""

from typing import Any

from tensorrelay.numpy.random._generator import Generator


class RandomState(Generator):
    def seed(self, seed: Any = None) -> None:
        self._seed(seed)

    def rand(self, *shape: int) -> Any:
        return self.random(shape)

    def randn(self, *shape: int) -> Any:
        return self.standard_normal(shape)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        return self.integers(low, high, size, dtype)

    random_sample = Generator.random
