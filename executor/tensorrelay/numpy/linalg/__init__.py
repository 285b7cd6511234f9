"""`numpy.linalg`, the array API standard's `linalg`, and SciPy's `solve_triangular`."""

import typing

from numpy.linalg import LinAlgError

from tensorrelay._api import dispatch
from tensorrelay.numpy._products import matmul, tensordot, vecdot
from tensorrelay.numpy._shapes import matrix_transpose
from tensorrelay.numpy.linalg._decompositions import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    qr,
    slogdet,
    svd,
    svdvals,
)
from tensorrelay.numpy.linalg._norms import cond, matrix_norm, matrix_rank, norm, vector_norm
from tensorrelay.numpy.linalg._products import cross, diagonal, matrix_power, multi_dot, outer, trace
from tensorrelay.numpy.linalg._solvers import (
    inv,
    lstsq,
    pinv,
    solve,
    solve_triangular,
    tensorinv,
    tensorsolve,
)

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot",
    "norm", "outer", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals", "tensordot",
    "tensorinv", "tensorsolve", "trace", "vecdot", "vector_norm",
]  # fmt: skip


def __getattr__(name: str) -> typing.NoReturn:
    raise AttributeError(f"tensorrelay.numpy.linalg has no {name}. {dispatch.INSTEAD}")
