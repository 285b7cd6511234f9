"""The public elementwise functions. Each takes tensors, numbers and host arrays, and at least one tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrelay._ir.site import here
from tensorrelay._ops import checks, elementwise


def _named(op: str, function: Any) -> Any:
    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"`numpy.{op}` of each element, on the worker."
    return function


def _unary(op: str) -> Callable[[Any], Any]:
    def function(x: Any, /) -> Any:
        return elementwise.apply(here(op), op, x)

    named: Callable[[Any], Any] = _named(op, function)
    return named


def _binary(op: str) -> Callable[[Any, Any], Any]:
    def function(x1: Any, x2: Any, /) -> Any:
        return elementwise.apply(here(op), op, x1, x2)

    named: Callable[[Any, Any], Any] = _named(op, function)
    return named


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
conj = _unary("conj")
cos = _unary("cos")
cosh = _unary("cosh")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
imag = _unary("imag")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
log1p = _unary("log1p")
log2 = _unary("log2")
log10 = _unary("log10")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
real = _unary("real")
reciprocal = _unary("reciprocal")
round = _unary("round")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
subtract = _binary("subtract")


def erf(x: Any, /) -> Any:
    """`scipy.special.erf` of each element, on the worker."""
    return elementwise.apply(here("erf"), "erf", x)


def expit(x: Any, /) -> Any:
    """The logistic function, `1 / (1 + exp(-x))`, of each element."""
    return elementwise.apply(here("expit"), "expit", x)


def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    """`x1` where the condition holds, and `x2` elsewhere."""
    return elementwise.apply(here("where"), "where", condition, x1, x2)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """Each element kept within the bounds. NaN passes on, and where the bounds cross `max` wins."""
    site = here("clip")
    dtype = checks.tensor("clip", "an operand", x).dtype
    if dtype.kind in "iu":
        # As in NumPy, a Python integer beyond the dtype's range bounds nothing.
        min = None if type(min) is int and min < np.iinfo(dtype).min else min
        max = None if type(max) is int and max > np.iinfo(dtype).max else max
    if min is None and max is None:
        return elementwise.astype(site, x, dtype)
    raised = x if min is None else elementwise.apply(site, "maximum", x, min)
    return raised if max is None else elementwise.apply(site, "minimum", raised, max)


def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    """A new tensor of that dtype, or with `copy=False` `x` itself if it has the dtype already."""
    return elementwise.astype(here("astype"), x, dtype, copy=copy)
