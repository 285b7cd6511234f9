"""Polynomials, as vectors of coefficients with the highest power first, and as `poly1d`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from tensorrelay._ir.errors import Unsupported
from tensorrelay.numpy import linalg
from tensorrelay.numpy._base import arrays, asarray, inexact, is_count, on_one_worker
from tensorrelay.numpy._calculus import convolve
from tensorrelay.numpy._creation import arange, eye, ones, vander, zeros, zeros_like
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy._masks import trim_zeros
from tensorrelay.numpy._padding import pad
from tensorrelay.numpy._shapes import atleast_1d
from tensorrelay.numpy._sorting import sort
from tensorrelay.numpy.linalg._operands import epsilon
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "poly", "poly1d", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval",
    "roots",
]  # fmt: skip


def _coefficients(p: Any) -> Any:
    return p.coeffs if isinstance(p, poly1d) else p


def _keeping_poly1d(function: Callable[..., Any]) -> Callable[..., Any]:
    """It gives a `poly1d` if it is given one."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*map(_coefficients, args), **{key: _coefficients(kwargs[key]) for key in kwargs})
        if not any(isinstance(each, poly1d) for each in (*args, *kwargs.values())):
            return result
        return tuple(map(poly1d, result)) if isinstance(result, tuple) else poly1d(result)

    return call


def polyval(p: Any, x: Any) -> Any:
    if isinstance(x, poly1d):
        return functools.reduce(lambda total, each: total * x + each, asarray(_coefficients(p)), 0)
    coefficients, x = arrays(_coefficients(p), x)
    return functools.reduce(lambda total, each: total * x + each, coefficients, zeros_like(x))


@_keeping_poly1d
def polyadd(a1: Any, a2: Any) -> Any:
    shorter, longer = sorted(atleast_1d(a1, a2), key=len)
    return longer + pad(shorter, (len(longer) - len(shorter), 0))


@_keeping_poly1d
def polysub(a1: Any, a2: Any) -> Any:
    first, second = arrays(a1, a2)
    return polyadd(first, -second)


@_keeping_poly1d
def polymul(a1: Any, a2: Any) -> Any:
    """It blocks, to drop its operands' leading zeros."""
    return convolve(*map(_trimmed, atleast_1d(a1, a2)))


@_keeping_poly1d
def polydiv(u: Any, v: Any) -> tuple[Any, Any]:
    """It blocks, to drop the remainder's leading zeros."""
    left, divisor = (each + 0.0 for each in atleast_1d(u, v))
    left = left.astype(np.result_type(left.dtype, divisor.dtype))
    steps = len(left) - len(divisor) + 1
    quotient = zeros(max(steps, 1), left.dtype, like=left)
    for at in range(steps):
        quotient[at] = left[at] / divisor[0]
        left[at : at + len(divisor)] -= quotient[at] * divisor
    return quotient, left[len(left) - len(_trimmed(abs(left) > 1e-8)) :]


@_keeping_poly1d
def polyder(p: Any, m: int = 1) -> Any:
    x = asarray(p)
    for _ in range(m):
        x = x[:-1] * arange(len(x) - 1, 0, -1, like=x)
    return x


@_keeping_poly1d
def polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    x = asarray(p)
    constants = [0] if k is None else [k] if is_count(k) else [*k]
    if 1 != len(constants) < m:
        raise UsageError(f"polyint: k must be one constant or {m}, got {len(constants)}")
    for constant in (constants * m)[:m]:
        x = concatenate([x / arange(len(x), 0, -1, like=x), [constant]])
    return x


def _trimmed(coefficients: Any) -> Any:
    """Without leading zeros, but for one if there is nothing else. It blocks."""
    kept = trim_zeros(coefficients, "f")
    return kept if kept.size else zeros(1, kept.dtype, like=kept)


def poly(seq_of_zeros: Any) -> Any:
    """From the roots, or from a matrix that has them as eigenvalues. With complex ones it blocks."""
    given = inexact(atleast_1d(seq_of_zeros))
    given = given if given.ndim == 1 else linalg.eigvals(given)
    product = ones(1, given.dtype, like=given)
    for root in given:
        product = pad(product, (0, 1)) - root * pad(product, (1, 0))
    is_real = given.dtype.kind == "c" and (sort(given) == sort(given.conj())).all()
    return product.real.copy() if is_real else product


def polyfit(
    x: Any, y: Any, deg: int, rcond: float | None = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    """It gives no RankWarning, which would take a wait. With `full`, the rank is among the results."""
    points, values = map(inexact, arrays(x, y))
    if (terms := int(deg) + 1) <= 0:
        raise UsageError(f"polyfit: deg must be 0 or more, got {deg}")
    if points.ndim != 1 or not points.size or values.ndim not in (1, 2) or len(points) != len(values):
        raise Unsupported(
            f"polyfit: x must be (m,) and y (m,) or (m, k), got {points.shape} and {values.shape}"
        )
    rcond = len(points) * epsilon(points) if rcond is None else rcond
    powers, columns = vander(points, terms), (..., *[None] * (values.ndim - 1))
    if w is not None:
        if (weights := asarray(w, like=points)).shape != points.shape:
            raise Unsupported(f"polyfit: w must be {points.shape}, as x is, got {weights.shape}")
        powers, values = powers * weights[:, None], values * weights[columns]
    # Columns of one length condition the problem better.
    scale = linalg.vector_norm(powers, axis=0)
    powers = powers / scale
    scaled, residuals, rank, s = linalg.lstsq(powers, values, rcond)
    coefficients = scaled / scale[columns]
    if full:
        return coefficients, residuals, rank, s, rcond
    if not cov:
        return coefficients
    unscaled = (linalg.inv(powers.T @ powers) / linalg.outer(scale, scale))[columns]
    if cov == "unscaled":
        return coefficients, unscaled
    if len(points) <= terms:
        raise UsageError(f"polyfit: a scaled covariance needs over {terms} points, got {len(points)}")
    return coefficients, unscaled * (residuals / (len(points) - terms))


@on_one_worker
def roots(p: Any) -> Any:
    """It blocks, as the count of the roots and whether they are real depend on the values."""
    if (given := inexact(asarray(_coefficients(p)))).ndim > 1:
        raise UsageError(f"roots: needs a vector, got shape {given.shape}")
    given = given.reshape(-1)
    present = given != 0
    if not present.any():
        return zeros(0, like=given)
    at_zero = int(present[::-1].argmax())
    trimmed = given[int(present.argmax()) : len(given) - at_zero]
    companion = eye(len(trimmed) - 1, k=-1, dtype=given.dtype, device=given.device)
    companion[:1] = -trimmed[1:] / trimmed[0]
    found = linalg.eigvals(companion)
    if given.dtype.kind != "c" and found.dtype.kind == "c" and not found.imag.any():
        found = found.real
    return concatenate([found, zeros(at_zero, found.dtype, like=given)])


class poly1d:
    """Its coefficients are on the workers. Making one blocks, to find its degree."""

    __array_ufunc__ = None
    """So that NumPy's scalars leave their operators to it."""

    def __init__(self, c_or_r: Any, r: bool = False, variable: str | None = None) -> None:
        given = atleast_1d(poly(c_or_r) if r else _coefficients(c_or_r))
        if given.ndim > 1:
            raise UsageError(f"poly1d: needs a vector, got shape {given.shape}")
        self.coeffs, self.variable = _trimmed(given), variable or getattr(c_or_r, "variable", "x")

    c = coef = coefficients = property(lambda self: self.coeffs)
    o = order = property(len)
    r = roots = property(roots)

    def __call__(self, val: Any) -> Any:
        return polyval(self, val)

    def deriv(self, m: int = 1) -> Any:
        return polyder(self, m)

    def integ(self, m: int = 1, k: Any = 0) -> Any:
        return polyint(self, m, k)

    def __len__(self) -> int:
        return len(self.coeffs) - 1

    def __iter__(self) -> Iterator[Any]:
        yield from self.coeffs

    def __getitem__(self, power: int) -> Any:
        return self.coeffs[len(self) - power] if 0 <= power <= len(self) else self.coeffs.dtype.type(0)

    def __setitem__(self, power: int, value: Any) -> None:
        if power < 0:
            raise UsageError(f"poly1d: has no negative powers, got {power}")
        if power > len(self):
            self.coeffs = pad(self.coeffs, (power - len(self), 0))
        self.coeffs[len(self) - power] = value

    def __neg__(self) -> "poly1d":
        return poly1d(-self.coeffs)

    def __pos__(self) -> Self:
        return self

    def __add__(self, other: Any) -> Any:
        return polyadd(self, other)

    def __sub__(self, other: Any) -> Any:
        return polysub(self, other)

    def __rsub__(self, other: Any) -> Any:
        return polysub(other, self)

    def __mul__(self, other: Any) -> Any:
        return poly1d(self.coeffs * other) if is_count(other) else polymul(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Any:
        return poly1d(self.coeffs / other) if is_count(other) else polydiv(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return poly1d(other / self.coeffs) if is_count(other) else polydiv(other, self)

    def __pow__(self, power: int) -> Any:
        if int(power) != power or power < 0:
            raise UsageError(f"poly1d: the power must be a whole number that is not negative, got {power}")
        return functools.reduce(polymul, [self] * int(power), poly1d(ones(1, int, like=self.coeffs)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, poly1d):
            return NotImplemented
        return len(self) == len(other) and bool((self.coeffs == other.coeffs).all())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.coeffs.__array__(dtype, copy)

    def __str__(self) -> str:
        return str(np.poly1d(self.coeffs.get(), variable=self.variable))

    def __repr__(self) -> str:
        return repr(np.poly1d(self.coeffs.get()))
