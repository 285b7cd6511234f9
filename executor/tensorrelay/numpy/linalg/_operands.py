"""Operands as LAPACK takes them."""

from typing import Any

import numpy as np

from tensorrelay._ir.errors import BadMatrix, Unsupported
from tensorrelay.numpy._base import arrays, asarray


def floating(op: str, *values: Any) -> list[Any]:
    """In one dtype. Integers and bools count as float64."""
    given = arrays(*values)
    for x in given:
        if x._spec.dtype.is_float and x.itemsize < 4:
            raise Unsupported(f'{op}: {x.dtype} has no routines. Use .astype("float32")')
    dtype = np.result_type(*(x.dtype if x._spec.dtype.is_inexact else "float64" for x in given))
    return [asarray(x, dtype) for x in given]


def matrices(op: str, a: Any) -> Any:
    if (x := asarray(a)).ndim < 2:
        raise BadMatrix(f"{op}: needs a matrix or a stack of them, got shape {x.shape}")
    return x


def squares(op: str, a: Any) -> Any:
    if (x := matrices(op, a)).shape[-1] != x.shape[-2]:
        raise BadMatrix(f"{op}: the last two axes must be of one length, got shape {x.shape}")
    return x


def adjoint(x: Any) -> Any:
    return (x.conj() if x.dtype.kind == "c" else x).mT


def squared(x: Any) -> Any:
    """The square of each magnitude, without the root that `abs` takes."""
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def epsilon(x: Any) -> float:
    return float(np.finfo(x.dtype).eps)
