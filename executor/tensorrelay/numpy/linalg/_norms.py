"""Norms, ranks and condition numbers. A norm is a fused reduction unless it needs singular values."""

import math
from typing import Any

from tensorrelay._ir.errors import BadMatrix
from tensorrelay._ops import checks
from tensorrelay.numpy._base import asarray, inexact, is_number
from tensorrelay.numpy._creation import eye
from tensorrelay.numpy._indexing import where
from tensorrelay.numpy._math import isnan, sqrt
from tensorrelay.numpy._shapes import expand_dims, moveaxis
from tensorrelay.numpy.linalg._decompositions import slogdet, svdvals
from tensorrelay.numpy.linalg._operands import epsilon, floating, matrices, squared, squares
from tensorrelay.numpy.linalg._solvers import above, inv
from tensorrelay_workers.protocol.errors import UsageError


def _greatest(sizes: Any, axis: Any, keepdims: bool = False) -> Any:
    """Of none at all it is zero."""
    return (sizes.max if sizes.size else sizes.sum)(axis, keepdims=keepdims)


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = inexact(asarray(x))
    if ord is None or ord == 2:
        return sqrt(squared(x).sum(axis, keepdims=keepdims))
    if not is_number(ord):
        raise UsageError(f"norm: the order of a vector's norm must be a number, got {ord!r}")
    if ord == 0:
        return (x != 0).sum(axis, dtype=x._spec.dtype.real, keepdims=keepdims)
    if ord == 1:
        return abs(x).sum(axis, keepdims=keepdims)
    if math.isinf(ord):
        return _greatest(abs(x), axis, keepdims) if ord > 0 else abs(x).min(axis, keepdims=keepdims)
    return (abs(x) ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = inexact(asarray(x))
    axes = checks.axes("norm", axis, x.shape)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise UsageError(f"norm: needs one axis or two, got {len(axes)}. For more, use vector_norm")
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    stack = moveaxis(x, axes, (-2, -1))
    if ord in (2, -2, "nuc"):
        sizes = svdvals(stack)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = abs(stack).sum(-2 if abs(ord) == 1 else -1)
    else:
        raise UsageError(
            f"norm: the order of a matrix's norm must be 'fro', 'nuc', ±1, ±2 or ±inf, got {ord!r}"
        )
    result = sizes.sum(-1) if ord == "nuc" else _greatest(sizes, -1) if ord > 0 else sizes.min(-1)
    return expand_dims(result, axes) if keepdims else result


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise UsageError("matrix_rank: give tol or rtol, not both")
    if (x := asarray(A)).ndim < 2:
        return (x != 0).any().astype("int64")
    s = svdvals(x)
    if tol is not None:
        return (s > (tol if is_number(tol) else asarray(tol, like=s)[..., None])).sum(-1)
    return above(s, max(x.shape[-2:]) * epsilon(s) if rtol is None else rtol).sum(-1)


def cond(x: Any, p: Any = None) -> Any:
    """It is infinite for a singular matrix. Any `p` but None and ±2 takes an inverse, on one worker."""
    (x,) = floating("cond", matrices("cond", x))
    if 0 in x.shape[-2:]:
        raise BadMatrix(f"cond: an empty matrix has none, got shape {x.shape}")
    if p in (None, 2, -2):
        s = svdvals(x)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        is_singular = slogdet(squares("cond", x)).sign == 0
        regular = where(is_singular[..., None, None], eye(x.shape[-1], dtype=x.dtype, device=x.device), x)
        ratio = where(is_singular, math.inf, matrix_norm(x, ord=p) * matrix_norm(inv(regular), ord=p))
    return where(isnan(ratio) & ~isnan(x).any((-2, -1)), math.inf, ratio)
