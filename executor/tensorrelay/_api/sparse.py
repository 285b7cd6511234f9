"""The handle to a sparse matrix."""

from typing import Any, NoReturn

from tensorrelay._api.tensor import states
from tensorrelay._client.token import Token
from tensorrelay._ir.site import here
from tensorrelay._ops import sparse
from tensorrelay._ops.sparse_memory import Sparse
from tensorrelay_workers.protocol.errors import UsageError


class SparseMatrix(Sparse):
    """A sparse matrix on one worker, from `Executor.create_sp_mat`, or by rows on all, from `shard`."""

    __slots__ = ()
    __array_ufunc__ = None

    @property
    def format(self) -> str:
        """The one that it came in and is read in: "coo", "csr", "csc" or "bsr"."""
        return self._form.format

    @property
    def nnz(self) -> int:
        """The number of stored entries, with duplicates and stored zeros."""
        return self._rows.values.size

    @property
    def worker(self) -> int | None:
        """The index of the worker that holds it, or None if it is sharded."""
        return self._placement.workers[0] if self._placement.is_dense else None

    @property
    def token(self) -> Token[Any]:
        """The latest write submitted."""
        return self._rows.values.token

    def __matmul__(self, other: Any) -> Any:
        return sparse.matmul(here("matmul"), self, other)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"{self!r} is not a dense array. It goes on the left of @, or to ex.spmv, ex.spmm or ex.sddmm, "
            "and ex.read(matrix) gives it back"
        )

    def __repr__(self) -> str:
        words = states(self._rows.values)
        state = next((each for each in words if each != "ready"), "ready")
        place = f"on worker {self.worker}" if self._placement.is_dense else f"by rows on {len(words)} workers"
        return (
            f"<SparseMatrix {self.format} {self.dtype} {self.shape} with {self.nnz} entries {place}: {state}>"
        )

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"{self!r} does not pickle: it is a handle that only its executor can use. "
            "Give a Ray task ex.read(matrix).ref, or ex.call the token ex.read(matrix)"
        )
