"""`==` and `!=` with an operand that is no tensor, number or array of numbers, such as None."""

import contextlib
import numbers
from typing import Any

import numpy as np

from tensorrelay._client.token import Token
from tensorrelay._ir.errors import Unsupported
from tensorrelay._ops import checks, elementwise
from tensorrelay._ops.handle import Handle, Tensor
from tensorrelay._ops.sparse_memory import Sparse

_NO_NUMBERS = "OSUM"
"""NumPy's kinds for objects, bytes, text and dates."""


def is_foreign(value: Any) -> bool:
    """Whether it is, or holds, something of which no tensor can be made."""
    if isinstance(value, Tensor | int | float | complex):
        return False
    if isinstance(value, list | tuple):
        try:
            checks.host_array("equal", value)
        except checks.TensorInside:
            return False
        except Unsupported:
            return True
        return False
    return not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in _NO_NUMBERS


def compare(site: str, op: str, x: Tensor, other: Any) -> Any:
    """As in NumPy, each element is compared with it, and what is no number equals none."""
    if isinstance(other, Handle | Sparse | Token):  # So that a list may hold all of an executor's handles.
        return NotImplemented
    if not isinstance(other, np.ndarray | np.generic) and (
        hasattr(other, "__array_ufunc__") or hasattr(other, "__array_priority__")
    ):
        return NotImplemented
    host = np.asarray(other)
    if host.dtype.kind not in _NO_NUMBERS:
        return elementwise.apply(site, op, x, host)
    if host.dtype == object and not host.ndim and not isinstance(lone := host.item(), numbers.Number):
        # An object may have its own idea of equality, as mock.ANY has.
        answer = lone.__eq__(x) if not isinstance(lone, type) else NotImplemented
        if answer is not NotImplemented and not isinstance(answer, bool | np.bool_):
            return NotImplemented
        holds = (answer is not NotImplemented and bool(answer)) == (op == "equal")
        return elementwise.apply(site, "logical_or" if holds else "logical_and", x, holds)
    values = [_number(each, x) for each in host.flat] if host.dtype == object else [None] * host.size
    is_number = np.reshape([each is not None for each in values], host.shape).astype(bool)
    given = np.reshape([False if each is None else each for each in values], host.shape)
    equal = elementwise.apply(site, "logical_and", elementwise.apply(site, "equal", x, given), is_number)
    return equal if op == "equal" else elementwise.apply(site, "logical_not", equal)


def _number(value: Any, x: Tensor) -> Any:
    """The plain number that it equals, if any. A Fraction or a Decimal may lie between two floats."""
    kinds: Any = (int, float, complex) if x._spec.dtype.is_integer else (float, complex)
    for kind in kinds if isinstance(value, numbers.Number | np.bool_) else ():
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if (plain := kind(value)) == value and (kind is not int or abs(plain) < 1 << 63):
                return plain
    return None
