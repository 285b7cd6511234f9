"""The executor's methods for sparse matrices."""

from typing import Any

from tensorrelay._api.methods.family import Family
from tensorrelay._api.sparse import SparseMatrix
from tensorrelay._api.tensor import Tensor
from tensorrelay._client.token import Token
from tensorrelay._ir.site import here
from tensorrelay._ops import (
    checks,
    sparse,
    sparse_memory,
)


class Sparse(Family):
    def create_sp_mat(self, matrix: Any, on: int = 0, *, after: Any = ()) -> SparseMatrix:
        """A sparse matrix from a SciPy COO, CSR, CSC or BSR one. Malformed indices are refused here."""
        worker = checks.worker(self._stream, "create_sp_mat", on)
        return SparseMatrix(self._stream, here("create_sp_mat"), matrix, worker, after)

    def destroy_sp_mat(self, matrix: SparseMatrix, *, after: Any = ()) -> Token[None]:
        """Ends the matrix. Its memory goes with its last op, whatever fails."""
        return sparse_memory.destroy(self._stream, here("destroy_sp_mat"), matrix, after)

    def spmv(
        self,
        a: SparseMatrix,
        x: Tensor,
        y: Tensor,
        *,
        alpha: float = 1,
        beta: float = 0,
        transpose_a: bool = False,
        after: Any = (),
    ) -> Token[None]:
        """`y = alpha·(a @ x) + beta·y`, for a sparse `a` and dense vectors."""
        flips = (bool(transpose_a), False)
        return sparse.product(self._stream, here("spmv"), a, {"x": x, "y": y}, (alpha, beta), flips, after)

    def spmm(
        self,
        a: SparseMatrix,
        b: Tensor,
        c: Tensor,
        *,
        alpha: float = 1,
        beta: float = 0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        after: Any = (),
    ) -> Token[None]:
        """`c = alpha·(a @ b) + beta·c`, for a sparse `a` and dense matrices."""
        flips = (bool(transpose_a), bool(transpose_b))
        return sparse.product(self._stream, here("spmm"), a, {"b": b, "c": c}, (alpha, beta), flips, after)

    def sddmm(
        self,
        a: Tensor,
        b: Tensor,
        c: SparseMatrix,
        *,
        alpha: float = 1,
        beta: float = 0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        after: Any = (),
    ) -> Token[None]:
        """Sets each stored entry of a sparse `c`, stored zeros too, to that of `alpha·(a @ b) + beta·c`."""
        flips = (bool(transpose_a), bool(transpose_b))
        return sparse.sddmm(self._stream, here("sddmm"), a, b, c, (alpha, beta), flips, after)
