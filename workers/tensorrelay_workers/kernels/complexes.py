"""The ops on complex numbers, as real expressions of their parts.

So they vectorise as the real ops do, and both dialects share them. Each computes all of its cases and selects
one. Infinities, NaN and the signs of zeros on branch cuts follow the array API standard. The inverse
functions and `tanh` use the formulas of Kahan's "Branch Cuts for Complex Elementary Functions" (1987).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorrelay_workers.kernels import ir
from tensorrelay_workers.kernels.formulas import Operand, Term, where

_LN2 = math.log(2)
_WHOLE_POWERS = 100
"""As in NumPy, a whole exponent below this size is applied by multiplying."""


class Pair(NamedTuple):
    re: Term
    im: Term

    @property
    def limits(self) -> "np.finfo[Any]":
        return np.finfo(np.dtype(self.re.expr.dtype))

    def constant(self, re: float, im: float = 0) -> "Pair":
        return Pair(self.re.alike(re), self.re.alike(im))

    def scaled(self, factor: Operand) -> "Pair":
        return Pair(self.re * factor, self.im * factor)


def _where(condition: Term, chosen: Pair, otherwise: Pair) -> Pair:
    return Pair(where(condition, chosen.re, otherwise.re), where(condition, chosen.im, otherwise.im))


def _signed(size: Operand, sign: Term) -> Term:
    return sign.alike(size).apply("copysign", sign)


# Tests


def _isnan(z: Pair) -> Term:
    return z.re.apply("isnan") | z.im.apply("isnan")


def _isinf(z: Pair) -> Term:
    return z.re.apply("isinf") | z.im.apply("isinf")


def _equal(a: Pair, b: Pair) -> Term:
    return a.re.equals(b.re) & a.im.equals(b.im)


def _is(z: Pair, number: float) -> Term:
    return _equal(z, z.constant(number))


def _exceeds(a: Pair, b: Pair, order: str = "greater_equal") -> Term:
    """NumPy orders by the real parts and then by the imaginary ones."""
    are_numbers = a.im.equals(a.im) & b.im.equals(b.im)
    return ((a.re > b.re) & are_numbers) | (a.re.equals(b.re) & a.im.apply(order, b.im))


# Arithmetic


def _multiply(a: Pair, b: Pair) -> Pair:
    return Pair(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def _slope(z: Pair) -> tuple[Term, Term, Term]:
    """For Smith's division: whether `re` is the longer part, the other over that, and |z|² over that."""
    is_flat = abs(z.re) >= abs(z.im)
    long, short = where(is_flat, z.re, z.im), where(is_flat, z.im, z.re)
    ratio = short / long
    return is_flat, ratio, long + short * ratio


def _divide(a: Pair, b: Pair) -> Pair:
    is_flat, ratio, divisor = _slope(b)
    flat, steep = (
        Pair(a.re + a.im * ratio, a.im - a.re * ratio),
        Pair(a.re * ratio + a.im, a.im * ratio - a.re),
    )
    return _where(_is(b, 0), a.scaled(math.inf), _where(is_flat, flat, steep).scaled(1 / divisor))


def _reciprocal(z: Pair) -> Pair:
    is_flat, ratio, divisor = _slope(z)
    return Pair(where(is_flat, 1, ratio) / divisor, -where(is_flat, ratio, 1) / divisor)


def _abs(z: Pair) -> Term:
    return z.re.apply("hypot", z.im)


def _in_range(z: Pair) -> tuple[Pair, Term]:
    """`z` times the square of a power of two, so that its size is a normal number; and that power."""
    size, limits = abs(z.re).apply("max", abs(z.im)), z.limits
    root = where(
        size > float(limits.max) / 4, 0.5, where(size < float(limits.tiny) * 4, 2.0**32, size.alike(1))
    )
    return z.scaled(root * root), root


def _sign(z: Pair) -> Pair:
    near, _ = _in_range(z)
    # Beside an infinite part, the other counts for nothing.
    re, im = (where(part.apply("isinf"), _signed(1, part), part * 0) for part in z)
    size = _abs(near)
    along_axis = _isinf(z) & (z.re.apply("isfinite") | z.im.apply("isfinite"))
    quotient = _where(along_axis, Pair(re, im), Pair(near.re / size, near.im / size))
    return _where(_is(z, 0), z.constant(0), quotient)


def _sqrt(z: Pair) -> Pair:
    near, root = _in_range(z)
    long = ((abs(near.re) + _abs(near)) * 0.5).apply("sqrt") / root
    short = where(long.equals(0), 0, abs(z.im) / (long + long))
    long, short = (where(z.im.apply("isinf"), math.inf, each) for each in (long, short))
    return Pair(where(z.re >= 0, long, short), _signed(where(z.re >= 0, short, long), z.im))


# Exponentials and logarithms


def _is_huge(z: Pair, size: Term) -> Term:
    """Whether exp(size) may overflow, though its product with a sine need not."""
    return size > math.log(z.limits.max) - 1


def _exp(z: Pair) -> Pair:
    x, y = z
    is_huge = _is_huge(z, x)
    grown = where(is_huge, x * 0.5, x).apply("exp")
    re, im = Pair(y.apply("cos"), y.apply("sin")).scaled(grown).scaled(where(is_huge, grown, 1))
    is_lost = x.apply("isinf") & ~y.apply("isfinite")
    return Pair(where(is_lost, grown, re), where(y.equals(0), y, where(is_lost & (x < 0), 0, im)))


def _expm1(z: Pair) -> Pair:
    (x, y), (re, im) = z, _exp(z)
    sine = (y * 0.5).apply("sin")
    near = x.apply("expm1") * y.apply("cos") - 2 * sine * sine
    return Pair(where(abs(x) < 1, near + 0, re - 1), im)


def _log_of_size(z: Pair, is_near: Term, excess: Term) -> Term:
    """Where it `is_near` the unit circle, `excess` is |z|² - 1."""
    near, root = _in_range(z)
    shift = where(root < 1, 2 * _LN2, where(root > 1, -64 * _LN2, root.alike(0)))
    return where(is_near, excess.apply("log1p") * 0.5, _abs(near).apply("log") + shift)


def _excess(z: Pair) -> tuple[Term, Term]:
    """The last arguments of `_log_of_size`."""
    long, short = (abs(z.re).apply(op, abs(z.im)) for op in ("max", "min"))
    return (long > 0.5) & (long < 2), (long - 1) * (long + 1) + short * short


def _log(z: Pair) -> Pair:
    return Pair(_log_of_size(z, *_excess(z)), z.im.apply("atan2", z.re))


def _log1p(z: Pair) -> Pair:
    x, y = z
    moved, is_small = Pair(x + 1, y), (abs(x) < 0.5) & (abs(y) < 0.5)
    is_near, excess = _excess(moved)
    re = _log_of_size(moved, is_near | is_small, where(is_small, x * (x + 2) + y * y, excess))
    return Pair(re, y.apply("atan2", moved.re))


def _whole_power(z: Pair, exponent: Term) -> Pair:
    count, power = abs(exponent).cast("int32"), z.constant(1)
    for bit in range(_WHOLE_POWERS.bit_length()):
        # The first factor is taken as it is, since a product with 1 would make NaN of an infinite part.
        grown = _where(count.apply("bit_and", (1 << bit) - 1).equals(0), z, _multiply(power, z))
        power, z = _where(count.apply("bit_and", 1 << bit).equals(0), power, grown), _multiply(z, z)
    return _where(exponent < 0, _divide(z.constant(1), power), power)


def _pow(a: Pair, b: Pair) -> Pair:
    is_whole = b.im.equals(0) & b.re.apply("round").equals(b.re) & (abs(b.re) < _WHOLE_POWERS)
    power = _where(is_whole, _whole_power(a, b.re), _exp(_multiply(b, _log(a))))
    of_zero = _where(b.re > 0, a.constant(0), a.constant(math.nan, math.nan))
    return _where(_is(a, 0) & ~_is(b, 0), of_zero, power)


def _with_shortcuts(z: Pair, exponent: Term, otherwise: Pair) -> Pair:
    """Those that NumPy takes for a real scalar, and the cube."""
    square = _multiply(z, z)
    for number, power in (
        (1, z),
        (-1, _reciprocal(z)),
        (0.5, _sqrt(z)),
        (2, square),
        (3, _multiply(z, square)),
    ):
        otherwise = _where(exponent.equals(number), power, otherwise)
    return otherwise


# Hyperbolic and trigonometric functions


def _hyperbolic(z: Pair) -> tuple[Term, Term, Term]:
    """sinh and cosh of the real part, each but for a last factor; and that factor."""
    is_huge = _is_huge(z, abs(z.re))
    x = where(is_huge, z.re * 0.5, z.re)
    cosh = x.apply("cosh")
    return x.apply("sinh"), cosh, where(is_huge, cosh + cosh, 1)


def _sinh(z: Pair) -> Pair:
    (x, y), (sinh, cosh, factor) = z, _hyperbolic(z)
    re, im = Pair(sinh * y.apply("cos"), cosh * y.apply("sin")).scaled(factor)
    is_lost = (x.equals(0) | x.apply("isinf")) & ~y.apply("isfinite")
    return Pair(where(is_lost, x, re), where(y.equals(0), y, im))


def _cosh(z: Pair) -> Pair:
    (x, y), (sinh, cosh, factor) = z, _hyperbolic(z)
    re, im = Pair(cosh * y.apply("cos"), sinh * y.apply("sin")).scaled(factor)
    is_lost = ~y.apply("isfinite")
    im = where(y.equals(0), y * _signed(1, x), where(is_lost & x.equals(0), 0, im))
    return Pair(where(is_lost & x.apply("isinf"), math.inf, re), im)


def _tanh(z: Pair) -> Pair:
    x, y = z
    tan, sinh = y.apply("tan"), x.apply("sinh")
    secant_squared, square = 1 + tan * tan, sinh * sinh
    divisor = 1 + secant_squared * square
    near = Pair(secant_squared * (1 + square).apply("sqrt") * sinh / divisor, tan / divisor)
    small = where(x.apply("isinf"), _signed(0, y), 4 * tan / secant_squared * (abs(x) * -2).apply("exp"))
    is_level = (abs(x) > 2 - math.log(z.limits.eps) / 2) & (y.apply("isfinite") | x.apply("isinf"))
    re, im = _where(is_level, Pair(_signed(1, x), small), near)
    return Pair(where(x.equals(0), x, re), where(y.equals(0), y, im))


def _rotated(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """-i f(iz), for an odd function that commutes with conjugation. Swapping the parts then does the same."""
    return lambda z: Pair(*function(Pair(z.im, z.re))[::-1])


def _is_far(z: Pair) -> Term:
    """Whether 1 is as nothing beside it."""
    far = 1 / float(z.limits.eps)
    return (abs(z.re) > far) | (abs(z.im) > far)


def _arc(z: Pair) -> tuple[Pair, Pair, Term]:
    """sqrt(1 - z), sqrt(1 + z), and the size of the imaginary part that asin and acos share."""
    below, above, is_far = _sqrt(Pair(1 - z.re, -z.im)), _sqrt(Pair(1 + z.re, z.im)), _is_far(z)
    height = where(is_far, _abs(z.scaled(0.5)), abs(below.re * above.im - below.im * above.re))
    return below, above, height.apply("asinh") + where(is_far, _LN2, height.alike(0))


def _asin(z: Pair) -> Pair:
    (x, y), (below, above, height) = z, _arc(z)
    angle = x.apply("atan2", where(_is_far(z), abs(y), below.re * above.re - below.im * above.im))
    return Pair(where(x.equals(0), x, angle), _signed(height, y))


def _acos(z: Pair) -> Pair:
    (x, y), (below, above, height), is_far = z, _arc(z), _is_far(z)
    angle = where(is_far, abs(y), below.re).apply("atan2", where(is_far, x, above.re))
    return Pair(where(x.equals(0), math.pi / 2, where(is_far, angle, angle + angle)), -_signed(height, y))


def _acosh(z: Pair) -> Pair:
    angle, height = _acos(z)
    return Pair(abs(height), _signed(angle, z.im))


def _atanh(z: Pair) -> Pair:
    x, y, is_far = abs(z.re), z.im, _is_far(z)
    rest, half = 1 - x, _abs(z.scaled(0.5))
    near = (4 * x / (rest * rest + y * y)).apply("log1p") * 0.25
    # Beside the pole, the square of y may underflow.
    near = where(x.equals(1) & (abs(y) < float(z.limits.eps)), (_LN2 - abs(y).apply("log")) * 0.5, near)
    re = where(_isinf(z) | x.equals(0), 0, where(is_far, x * 0.25 / half / half, near))
    angle = (y + y).apply("atan2", rest * (1 + x) - y * y) * 0.5
    is_right = (is_far & ~_isnan(z)) | y.apply("isinf")
    return Pair(_signed(re, z.re), where(is_right, _signed(math.pi / 2, y), angle))


FORMULAS: dict[str, Callable[..., Pair | Term]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "conj": lambda z: Pair(z.re, -z.im),
    "positive": lambda z: z,
    "negative": lambda z: Pair(-z.re, -z.im),
    "round": lambda z: Pair(z.re.apply("round"), z.im.apply("round")),
    "add": lambda a, b: Pair(a.re + b.re, a.im + b.im),
    "subtract": lambda a, b: Pair(a.re - b.re, a.im - b.im),
    "multiply": _multiply,
    "square": lambda z: _multiply(z, z),
    "divide": _divide,
    "reciprocal": _reciprocal,
    "abs": _abs,
    "sign": _sign,
    "sqrt": _sqrt,
    "isnan": _isnan,
    "isinf": _isinf,
    "isfinite": lambda z: z.re.apply("isfinite") & z.im.apply("isfinite"),
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "greater": lambda a, b: _exceeds(a, b, "greater"),
    "greater_equal": _exceeds,
    "less": lambda a, b: _exceeds(b, a, "greater"),
    "less_equal": lambda a, b: _exceeds(b, a),
    "maximum": lambda a, b: _where(_isnan(a) | _exceeds(a, b), a, b),
    "minimum": lambda a, b: _where(_isnan(a) | _exceeds(b, a), a, b),
    "fmax": lambda a, b: _where(_isnan(b) | _exceeds(a, b), a, b),
    "fmin": lambda a, b: _where(_isnan(b) | _exceeds(b, a), a, b),
    "exp": _exp,
    "exp2": lambda z: _exp(z.scaled(_LN2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z).scaled(1 / _LN2),
    "log10": lambda z: _log(z).scaled(1 / math.log(10)),
    "log1p": _log1p,
    "pow": _pow,
    "scalar_pow": lambda a, b: _with_shortcuts(a, b.re, _pow(a, b)),
    "shortcut_pow": lambda a, b: _with_shortcuts(a, b.re, a),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(Pair(-z.im, z.re)),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}


def apply(op: str, *operands: ir.Expr) -> ir.Expr:
    """The operands have one complex dtype."""
    value = FORMULAS[op](*(Pair(*map(Term, ir.parts(each))) for each in operands))
    return value.expr if isinstance(value, Term) else ir.from_parts(value.re.expr, value.im.expr)
