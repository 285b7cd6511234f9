"""Conjugate gradients. Every scalar stays on the workers, which stop by themselves at the right iteration."""

import math
import os
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs._inputs import (
    Input,
    Source,
    count,
    digest,
    reading,
    real,
    scipy,
    sparse_matrix,
    unit_scale,
)
from tensorrelay.jobs._placing import Placing, Workers
from tensorrelay.jobs._resume import Folder, Progress, Run
from tensorrelay.jobs._table import Columns, Options


class Solution(NamedTuple):
    x: NDArray[np.float64]
    residual: float
    """‖b − A·x‖ / ‖b‖, worked out from `x`."""
    iterations: int
    converged: bool


def solve(
    matrix: Any,
    rhs: Source | None = None,
    *,
    columns: Columns | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    tol: float = 1e-8,
    max_iterations: int | None = None,
    checkpoint: Folder | None = None,
    workers: Workers = None,
    device: str = "auto",
    address: str | None = None,
    progress: Progress | None = None,
    **placing: Unpack[Placing],
) -> Solution:
    """Solves `matrix @ x = rhs` for a symmetric positive definite matrix: `tensorrelay run solve`.

    `rhs` is all ones by default, and `max_iterations` ten times the rows. Check `converged`, which says
    whether the true residual is at most `tol`. `columns`, `header` and `decimal` are for a table `rhs`.
    """
    job = Solve(matrix, rhs, tol, max_iterations, Options(columns, header, decimal))
    with tr.Executor(workers, device=device, address=address, **placing) as ex:
        return Run(ex, job, checkpoint, progress).finish()


class Solve:
    name = "solve"

    def __init__(
        self,
        matrix: Any,
        rhs: Source | None,
        tol: float,
        max_iterations: int | None,
        table: Options | None = None,
    ) -> None:
        self.tol = real("tol", tol)
        self.label = os.fsdecode(matrix) if isinstance(matrix, str | os.PathLike) else "matrix"
        with reading(self.label, "a matrix"):
            self.matrix = _checked(sparse_matrix(matrix), self.label)
        rows = self.matrix.shape[0]
        self.limit = 10 * rows if max_iterations is None else count("max_iterations", max_iterations, 1)
        self.rhs = Input(np.ones(rows) if rhs is None else rhs, "rhs", table)
        if self.rhs.shape not in ((rows,), (rows, 1), (1, rows)):
            raise tr.UsageError(
                f"{self.rhs.label}: has shape {self.rhs.shape}; {self.label} needs a vector of {rows:,}"
            )

    def identity(self) -> object:
        parts = self.matrix.data, self.matrix.indices, self.matrix.indptr
        return [*map(digest, parts)], self.rhs.digest(), self.tol

    def program(self, run: Run[Any]) -> Solution:
        b = run.ex.shard(self.rhs.shard(run.ex).to(0).reshape(-1)).astype("float64")
        found = self.iterate(run, run.ex.shard(self.matrix), b)
        # The residual is that of a scaled system, and says nothing of what scaling back does to x.
        if found.iterations and not np.finfo(np.float64).tiny <= abs(found.x).max() < math.inf:
            raise tr.UsageError(
                f"{self.label}: the solution is too large or too small for float64. "
                f"Scale the matrix and {self.rhs.label} nearer to 1"
            )
        return found

    def iterate(self, run: Run[Any], a: tr.SparseMatrix, b: Any) -> Solution:
        ex, scale = run.ex, unit_scale(b)
        b = b * scale
        bb = tr.vecdot(b, b)
        goal = self.tol * self.tol * bb
        state = run.resume(self.limit)[1] or {
            "x": tr.zeros_like(b),
            "r": b.copy(),
            "p": b.copy(),
            "rr": bb.copy(),
            "best": bb.copy(),
            "done": ex.replicate(np.int64(0)),
        }
        x, r, p, rr, best, done = (state[name] for name in ("x", "r", "p", "rr", "best", "done"))
        q = tr.zeros_like(b)
        with ex.capture() as iteration:
            ex.spmv(a, p, q)
            pq = tr.vecdot(p, q)
            # When this is false an iteration changes nothing.
            going = (rr > goal) & (pq > 0) & (done < self.limit)
            alpha = tr.where(going, rr / pq, 0)
            r -= alpha * q
            new = tr.vecdot(r, r)
            x += alpha * p
            p[...] = tr.where(going, r + new / rr * p, p)
            rr[...] = new
            done += going
            over = ~(going & (rr > goal) & (done < self.limit))
        while True:
            run.advance(iteration, self.limit, until=over)
            reached, stopped = ex.read(done), ex.read(over)
            run.reached(int(reached.result()), self.limit, state)
            if not stopped.result():
                continue

            q[...] = b - a @ x
            true = tr.vecdot(q, q)
            # Rounding lets `r` drift below the true residual. Starting again from that helps, up to a point.
            if not ((rr <= goal) & (true > goal) & (true < best / 4)):
                break
            r[...], p[...], rr[...], best[...] = q, q, true, true

        if (rr > goal) & (pq <= 0) & (rr > bb * 1e-200):
            raise tr.UsageError(
                f"{self.label}: is not positive definite: iteration {int(done) + 1:,} found a direction p "
                "with p·A·p ≤ 0. Conjugate gradients cannot solve it"
            )
        residual = math.sqrt(float(true) / (float(bb) or 1))
        answer = Solution(np.asarray(x / scale), residual, int(done), bool(true <= goal))
        run.reached(answer.iterations, answer.iterations)
        return answer


def _checked(matrix: Any, label: str) -> Any:
    """As CSR of float64, after the checks that need no iteration."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
        raise tr.UsageError(f"{label}: is not square, or is empty: its shape is {matrix.shape}")
    if matrix.dtype.kind not in "biuf":
        raise tr.UsageError(f"{label}: holds {matrix.dtype}; it must be real")
    if matrix.nnz < matrix.shape[0]:
        raise tr.UsageError(
            f"{label}: is not positive definite: it has {matrix.shape[0]:,} rows and only {matrix.nnz:,} "
            "entries, so its diagonal has a zero. Conjugate gradients cannot solve it"
        )
    rounding = 1e-6 if matrix.dtype == np.float32 else 1e-12
    matrix = scipy("sparse").csr_array(matrix).astype(np.float64, copy=False)
    if not np.isfinite(matrix.data).all():
        raise tr.UsageError(f"{label}: holds a NaN or an infinity; values must be finite")
    diagonal, skew = matrix.diagonal(), (matrix - matrix.T).tocoo()
    sizes = np.sqrt(abs(diagonal))
    if (uneven := abs(skew.data) > rounding * sizes[skew.row] * sizes[skew.col]).any():
        i, j = skew.row[uneven.argmax()], skew.col[uneven.argmax()]
        raise tr.UsageError(
            f"{label}: is not symmetric: counting from 0, entry ({i}, {j}) is {matrix[i, j]} and entry "
            f"({j}, {i}) is {matrix[j, i]}. Conjugate gradients cannot solve it"
        )
    if diagonal[i := diagonal.argmin()] <= 0:
        remedy = "Negate both sides" if diagonal.max() < 0 else "Conjugate gradients cannot solve it"
        raise tr.UsageError(
            f"{label}: is not positive definite: counting from 0, entry ({i}, {i}) is {diagonal[i]}. {remedy}"
        )
    return matrix
