"""Weighted means, covariances and correlations."""

from typing import Any

import numpy as np

from tensorrelay._ops import checks
from tensorrelay.numpy import _math
from tensorrelay.numpy._base import arrays, asarray
from tensorrelay.numpy._indexing import diagonal
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy._shapes import atleast_2d, broadcast_to
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["average", "corrcoef", "cov"]


def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """Weights that sum to zero give NaN, where NumPy raises."""
    if weights is None:
        mean = (x := asarray(a)).mean(axis, keepdims=keepdims)
        total = asarray(x.size / max(mean.size, 1), mean.dtype, like=x)
    else:
        x, w = arrays(a, weights)
        dtype = np.result_type(x.dtype, w.dtype, *["float64"] * (x.dtype.kind in "biu"))
        if w.shape != x.shape:
            axes = checks.axes("average", axis, x.shape)
            if axis is None or w.shape != tuple(x.shape[at] for at in axes):
                raise UsageError(
                    f"average: weights of shape {w.shape} suit neither {x.shape} nor its axis {axis}"
                )
            w = w.transpose(np.argsort(axes).tolist())
            w = w.reshape([size if at in axes else 1 for at, size in enumerate(x.shape)])
        total = w.sum(axis, dtype, keepdims=keepdims)
        mean = _math.multiply(x, w, dtype=dtype).sum(axis, keepdims=keepdims) / total
    return (mean, broadcast_to(total, mean.shape).copy()) if returned else mean


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = arrays(m, *[y] * (y is not None))
    if any(each.ndim > 2 for each in given):
        raise UsageError(f"cov: takes vectors and matrices, got shape {given[0].shape}")
    dtype = dtype or np.result_type(*(each.dtype for each in given), "float64")
    rows = [asarray(atleast_2d(each) if rowvar or each.ndim < 2 else each.T, dtype) for each in given]
    x = rows[0] if y is None else concatenate(rows)
    counts, trust = (
        each if each is None else asarray(each, "float64", like=x) for each in (fweights, aweights)
    )
    weights = trust if counts is None else counts if trust is None else counts * trust
    ddof = int(not bias) if ddof is None else ddof
    mean, total = average(x, 1, weights, returned=True, keepdims=True)
    if weights is None:
        freedom: Any = x.shape[1] - ddof
    else:
        freedom = total[0, 0] - ddof * (1 if trust is None else (weights * trust).sum() / total[0, 0])
    centred = x - mean
    weighted = centred if weights is None else centred * weights
    products = centred @ (weighted.conj() if x.dtype.kind == "c" else weighted).T
    return (products / _math.maximum(freedom, 0)).astype(dtype).squeeze()


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    if not (covariance := cov(x, y, rowvar, dtype=dtype)).ndim:
        return covariance / covariance
    deviations = _math.sqrt(diagonal(covariance).real)
    result = covariance / deviations[:, None] / deviations
    for part in (result.real, result.imag) if result.dtype.kind == "c" else (result,):
        _math.clip(part, -1, 1, out=part)
    return result
