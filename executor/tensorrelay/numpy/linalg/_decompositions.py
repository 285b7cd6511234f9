"""Factorisations, eigenvalues and determinants."""

import functools
from typing import Any, NamedTuple

import numpy as np

from tensorrelay._ir.site import here
from tensorrelay._ops import blocking, routines, tall, triangular
from tensorrelay.numpy._base import on_one_worker, scalar_if_0d
from tensorrelay.numpy._indexing import triu
from tensorrelay.numpy.linalg._operands import adjoint, floating, matrices, squares
from tensorrelay_workers.protocol.errors import UsageError


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    site, (x,) = here("cholesky"), floating("cholesky", squares("cholesky", a))
    return triangular.cholesky(site, x.mT).mT if upper else triangular.cholesky(site, x)


def qr(a: Any, mode: str = "reduced") -> Any:
    site, (x,) = here("qr"), floating("qr", matrices("qr", a))
    if mode not in ("reduced", "complete", "r", "raw"):
        raise UsageError(f"qr: mode must be 'reduced', 'complete', 'r' or 'raw', got {mode!r}")
    if mode != "raw" and routines.is_spread(x) and tall.is_tall(x.mT):
        # The leading square of a wide matrix decides Q.
        q, _ = tall.qr(site, x[:, : len(x)], "reduced")
        factors: Any = q, triu(adjoint(q) @ x)
    else:
        factors = tall.qr(site, x, mode)
    return factors[-1] if mode == "r" else (*factors,) if mode == "raw" else QRResult(*factors)


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """A tall or wide matrix stays split only without `full_matrices`. `hermitian` changes nothing."""
    site, (x,) = here("svd"), floating("svd", matrices("svd", a))
    if not compute_uv:
        return tall.singular_values(site, x)
    return SVDResult(*tall.svd(site, x, is_full=bool(full_matrices)))


def svdvals(x: Any, /) -> Any:
    return tall.singular_values(here("svdvals"), *floating("svdvals", matrices("svdvals", x)))


def _hermitian(op: str, a: Any, triangle: str, count: int) -> list[Any]:
    if str(triangle).upper() not in ("L", "U"):
        raise UsageError(f"{op}: UPLO must be 'L' or 'U', got {triangle!r}")
    (x,) = floating(op, squares(op, a))
    outlines = [(x._spec.dtype.real, x.shape[:-1]), (x._spec.dtype, x.shape)]
    return routines.linalg(here(op), op, [x], outlines[:count], UPLO=triangle.upper())


@on_one_worker
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    return EighResult(*_hermitian("eigh", a, UPLO, 2))


@on_one_worker
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _hermitian("eigvalsh", a, UPLO, 1)[0]


def _general(op: str, a: Any, count: int) -> list[Any]:
    (x,) = floating(op, squares(op, a))
    dtype = np.result_type(x.dtype, "complex64").name
    results: list[Any] = routines.linalg(here(op), op, [x], [(dtype, x.shape[:-1]), (dtype, x.shape)][:count])
    if x.dtype.kind == "c" or not _numpy_gives_real() or x._stream.capture() is not None:
        return results
    is_complex = blocking.read(here(op), results[0].imag.any())
    return results if is_complex else [each.real.copy() for each in results]


@functools.cache
def _numpy_gives_real() -> bool:
    """NumPy 2.4 does, where the array API standard has complex results only."""
    return bool(np.linalg.eigvals([[1.0]]).dtype.kind == "f")


@on_one_worker
def eig(a: Any) -> EigResult:
    """It blocks, as a real matrix's results are real if all eigenvalues are, except in a capture."""
    return EigResult(*_general("eig", a, 2))


@on_one_worker
def eigvals(a: Any) -> Any:
    """It blocks, and gives real or complex values, as `eig` does."""
    return _general("eigvals", a, 1)[0]


@on_one_worker
def det(a: Any) -> Any:
    (x,) = floating("det", squares("det", a))
    return scalar_if_0d(routines.linalg(here("det"), "det", [x], [(x._spec.dtype, x.shape[:-2])])[0])


@on_one_worker
def slogdet(a: Any) -> SlogdetResult:
    (x,) = floating("slogdet", squares("slogdet", a))
    outlines = [(dtype, x.shape[:-2]) for dtype in (x._spec.dtype, x._spec.dtype.real)]
    return SlogdetResult(*map(scalar_if_0d, routines.linalg(here("slogdet"), "slogdet", [x], outlines)))
