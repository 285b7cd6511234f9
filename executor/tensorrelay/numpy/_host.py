"""The calls that are left to NumPy, because their operand is something that no tensor can stand for."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy._base import is_text

_Function = TypeVar("_Function", bound=Callable[..., Any])


def downloaded(value: Any) -> Any:
    """With a NumPy array for each tensor, in tuples and lists too."""
    if type(value) in (tuple, list):
        return type(value)(map(downloaded, value))
    return np.asarray(value) if isinstance(value, Tensor) else value


def is_container(value: Any) -> bool:
    """Whether it is another library's array, such as a pandas Series, which answers NumPy's calls itself."""
    return hasattr(type(value), "__array_ufunc__") and not isinstance(value, Tensor | np.ndarray)


def is_labels(value: Any) -> bool:
    """Whether it holds text, dates or objects."""
    return is_text(value) or getattr(getattr(value, "dtype", None), "kind", "f") in "OSUTMm"


def _left_to_numpy(applies: Callable[[Any], bool], operands: int) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        theirs = getattr(np, function.__name__)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            for each in args[:operands]:
                if not isinstance(each, Tensor) and applies(each):
                    return theirs(*downloaded(args), **{name: downloaded(kwargs[name]) for name in kwargs})
            return function(*args, **kwargs)

        return cast(_Function, call)

    return decorate


def asks_containers(function: _Function) -> _Function:
    """For a function that NumPy hands to its operand's method. A Series skips NaN, and keeps its index."""
    return _left_to_numpy(is_container, 1)(function)


def takes_labels(operands: int) -> Callable[[_Function], _Function]:
    """For a function that programs also call on labels, among that many leading arguments."""
    return _left_to_numpy(is_labels, operands)


def writes_host_arrays(function: _Function) -> _Function:
    """For a function that changes its first argument, which may be a NumPy array from another library."""
    return _left_to_numpy(lambda each: isinstance(each, np.ndarray), 1)(function)
