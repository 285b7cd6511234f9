"""The functions on polynomials that need `linalg`."""

from typing import Any

from tensorrelay._ir.errors import Unsupported
from tensorrelay.numpy import linalg
from tensorrelay.numpy._base import arrays, asarray, inexact, on_one_worker
from tensorrelay.numpy._creation import eye, vander, zeros
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy.linalg._operands import epsilon
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["polyfit", "roots"]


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
    if (given := inexact(asarray(p))).ndim > 1:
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
