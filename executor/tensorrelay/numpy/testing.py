"""NumPy's assertions. They download their arguments, to show the values that differ."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrelay._ops.handle import Tensor

__all__ = [
    "assert_allclose", "assert_almost_equal", "assert_array_almost_equal", "assert_array_equal",
    "assert_array_less", "assert_equal",
]  # fmt: skip


def _downloaded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _downloaded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_downloaded, value)]
    return np.asarray(value)[()] if isinstance(value, Tensor) else value


def _assertion(name: str) -> Callable[..., None]:
    def check(*args: Any, **kwargs: Any) -> None:
        # NumPy imports its `testing`, which is slow to load, only when this is first called.
        getattr(np.testing, name)(*_downloaded(args), **_downloaded(kwargs))

    check.__name__ = name
    return check


assert_allclose, assert_equal, assert_almost_equal = map(
    _assertion, ("assert_allclose", "assert_equal", "assert_almost_equal")
)
assert_array_equal, assert_array_almost_equal, assert_array_less = map(
    _assertion, ("assert_array_equal", "assert_array_almost_equal", "assert_array_less")
)
