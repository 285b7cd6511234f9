"""Elementwise functions. All are fused."""

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrelay._ir.site import here
from tensorrelay._ops import elementwise, functions
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy import _creation
from tensorrelay.numpy._base import arrays, asarray, in_common, inexact, into, is_number, operand
from tensorrelay.numpy._host import asks_containers
from tensorrelay.numpy._indexing import where
from tensorrelay.numpy._ufunc import Equality, ufunc
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "around", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_count",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "cbrt", "ceil", "clip", "conj", "conjugate", "copysign", "cos", "cosh", "deg2rad", "degrees", "divide",
    "divmod", "equal", "erf", "erfc", "exp", "exp2", "expit", "expm1", "fabs", "fix", "float_power", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "frexp", "gcd", "greater", "greater_equal", "heaviside", "hypot",
    "imag", "invert", "isclose", "iscomplex", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal",
    "lcm", "ldexp", "left_shift", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp",
    "logaddexp2", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod",
    "modf", "multiply", "nan_to_num", "negative", "nextafter", "not_equal", "piecewise", "positive", "pow",
    "power", "rad2deg", "radians", "real", "real_if_close", "reciprocal", "remainder", "right_shift", "rint",
    "round", "select", "sign", "signbit", "sin", "sinc", "sinh", "spacing", "sqrt", "square", "subtract",
    "tan", "tanh", "true_divide", "trunc", "ufunc",
]  # fmt: skip

add, subtract, multiply, divide, floor_divide = map(
    ufunc, ("add", "subtract", "multiply", "divide", "floor_divide")
)
remainder, fmod, pow, negative, positive = map(ufunc, ("remainder", "fmod", "pow", "negative", "positive"))
abs, sign, square, reciprocal, sqrt, cbrt = map(
    ufunc, ("abs", "sign", "square", "reciprocal", "sqrt", "cbrt")
)
gcd, lcm, hypot, conj = map(ufunc, ("gcd", "lcm", "hypot", "conj"))
exp, exp2, expm1, log, log2, log10, log1p = map(
    ufunc, ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")
)
logaddexp, logaddexp2 = map(ufunc, ("logaddexp", "logaddexp2"))
sin, cos, tan, asin, acos, atan, atan2 = map(ufunc, ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"))
sinh, cosh, tanh, asinh, acosh, atanh = map(ufunc, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
floor, ceil, trunc, signbit, copysign = map(ufunc, ("floor", "ceil", "trunc", "signbit", "copysign"))
nextafter, spacing, ldexp = map(ufunc, ("nextafter", "spacing", "ldexp"))
minimum, maximum, fmin, fmax = map(ufunc, ("minimum", "maximum", "fmin", "fmax"))
less, less_equal = map(ufunc, ("less", "less_equal"))
equal, not_equal = map(Equality, ("equal", "not_equal"))
greater, greater_equal, isnan, isinf, isfinite = map(
    ufunc, ("greater", "greater_equal", "isnan", "isinf", "isfinite")
)
logical_and, logical_or, logical_xor, logical_not = map(
    ufunc, ("logical_and", "logical_or", "logical_xor", "logical_not")
)
bitwise_and, bitwise_or, bitwise_xor = map(ufunc, ("bitwise_and", "bitwise_or", "bitwise_xor"))
bitwise_invert, bitwise_count = map(ufunc, ("bitwise_invert", "bitwise_count"))
bitwise_left_shift, bitwise_right_shift = map(ufunc, ("bitwise_left_shift", "bitwise_right_shift"))
erf, erfc, expit = (ufunc(name, like=np.cbrt) for name in ("erf", "erfc", "expit"))
"""These three are SciPy's."""

absolute, true_divide, mod, power, conjugate = abs, divide, remainder, pow, conj
arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh = asin, acos, atan, atan2, asinh, acosh, atanh
invert = bitwise_not = bitwise_invert
left_shift, right_shift = bitwise_left_shift, bitwise_right_shift


def _part(op: str, x: Any) -> Any:
    return elementwise.apply(here(op), op, x)


def _modf(x: Any) -> tuple[Any, Any]:
    whole = trunc(x)
    return copysign(where(isinf(x), 0, x - whole), x), whole


rint = ufunc("rint", functions.round)
fabs = ufunc("fabs", abs)
float_power = ufunc("float_power", pow)
deg2rad, radians = (ufunc(name, lambda x: x * (math.pi / 180)) for name in ("deg2rad", "radians"))
rad2deg, degrees = (ufunc(name, lambda x: x * (180 / math.pi)) for name in ("rad2deg", "degrees"))
heaviside = ufunc("heaviside", lambda x, middle: where(x == 0, middle, maximum(sign(x), 0)))
divmod = ufunc("divmod", lambda x1, x2: (x1 // x2, x1 % x2))
modf = ufunc("modf", _modf)
frexp = ufunc("frexp", lambda x: (_part("mantissa", x), _part("exponent", x)))


def real(val: Any) -> Any:
    return (val if is_number(val) else asarray(val)).real


def imag(val: Any) -> Any:
    return (val if is_number(val) else asarray(val)).imag


def angle(z: Any, deg: bool = False) -> Any:
    turn = atan2(imag(z), real(z))
    return degrees(turn) if deg else turn


def iscomplex(x: Any) -> Any:
    return imag(x) != 0


def isreal(x: Any) -> Any:
    return imag(x) == 0


def real_if_close(a: Any, tol: float = 100) -> Any:
    """It blocks, as the dtype depends on the values."""
    if (x := asarray(a)).dtype.kind != "c":
        return x
    return x.real if (abs(x.imag) < (tol * np.finfo(x.dtype).eps if tol > 1 else tol)).all() else x


def isposinf(x: Any, out: Any = None) -> Any:
    return equal(x, math.inf, out=out)


def isneginf(x: Any, out: Any = None) -> Any:
    return equal(x, -math.inf, out=out)


def fix(x: Any, out: Any = None) -> Any:
    return trunc(x, out=out)


@asks_containers
def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    """Halves go to the even side."""
    if is_number(a) and out is None:
        return np.round(a, decimals)
    x, scale = asarray(a), 10.0 ** builtins.abs(decimals)
    if not decimals or (decimals > 0 and x.dtype.kind in "biu"):
        return into("round", out, functions.round(x))
    rounded = functions.round(x * scale) / scale if decimals > 0 else functions.round(x / scale) * scale
    return into("round", out, asarray(rounded, x.dtype))


around = round


@asks_containers
def clip(
    a: Any, min: Any = None, max: Any = None, out: Any = None, *, a_min: Any = None, a_max: Any = None
) -> Any:
    """NaN passes on, and where the bounds cross `max` wins."""
    bounds = (a_min if min is None else min), (a_max if max is None else max)
    if out is None and all(each is None or is_number(each) for each in (a, *bounds)):
        return np.clip(a, *bounds)
    x = a if isinstance(a, Tensor) else arrays(a, *(each for each in bounds if each is not None))[0]
    clipped = functions.clip(x, *(each if each is None else operand(each, x) for each in bounds))
    return into("clip", out, clipped, broadcasts=True)


def sinc(x: Any) -> Any:
    turned = math.pi * inexact(asarray(x))
    return where(turned == 0, 1, sin(turned) / turned)


def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = asarray(x, copy=copy or None)
    if result.dtype.kind in "biu":
        return result
    largest = float(np.finfo(result.dtype).max)
    for part in (result.real, result.imag) if result.dtype.kind == "c" else (result,):
        high = where(part == math.inf, largest if posinf is None else posinf, part)
        finite = where(part == -math.inf, -largest if neginf is None else neginf, high)
        part[...] = where(isnan(part), nan, finite)
    return into("nan_to_num", x, result) if isinstance(x, np.ndarray) and not copy else result


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    if is_number(a) and is_number(b):
        return np.isclose(a, b, rtol, atol, equal_nan)
    x, y = (each if is_number(each) else tensor for each, tensor in zip((a, b), arrays(a, b), strict=True))
    y = y + 0.0 if is_number(y) else inexact(y)
    is_close = ((abs(x - y) <= atol + rtol * abs(y)) & isfinite(y)) | (x == y)
    return is_close | (isnan(x) & isnan(y)) if equal_nan else is_close


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise UsageError(
            f"select: needs a choice for each condition, got {len(choicelist)} for {len(condlist)}"
        )
    conditions = arrays(*condlist)
    *choices, result = in_common(*choicelist, default, like=conditions[0])
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = where(condition, choice, result)
    return result


def piecewise(
    x: Any, condlist: Any, funclist: Sequence[Callable[..., Any] | float], *args: Any, **kwargs: Any
) -> Any:
    """It blocks for each function, which is given only the elements that its condition selects."""
    x = asarray(x)
    conditions = [condlist] if isinstance(condlist, Tensor) and condlist.ndim == x.ndim else [*condlist]
    if len(funclist) - len(conditions) not in (0, 1):
        raise UsageError(f"piecewise: {len(conditions)} conditions take as many functions, or one more")
    masks = [asarray(each, bool, like=x) for each in conditions]
    if len(funclist) > len(masks):
        masks.append(~functools.reduce(logical_or, masks))
    result = _creation.zeros_like(x)
    for mask, each in zip(masks, funclist, strict=True):
        if not callable(each):
            result[mask] = each
        elif (chosen := x[mask]).size:
            result[mask] = each(chosen, *args, **kwargs)
    return result
