"""`tensorrelay run solve`."""

import os
from typing import Any

import click

from tensorrelay.cli import _job, _options
from tensorrelay.jobs._seeded import conduction
from tensorrelay.jobs._solve import Solve
from tensorrelay.jobs._table import Options

_OUT = "solution.npy"
_SEEDED_SIDE = 128


@click.command()
@click.argument("matrix", required=False)
@click.argument("rhs", required=False)
@_job.table("RHS")
@click.option("--tol", default=1e-8, help="The residual to reach, relative to RHS.")
@click.option("--max-iterations", type=_options.COUNT, help="Give up then.  [default: ten times the rows]")
@_job.options("A .npy of x.", _OUT)
def solve(
    matrix: str | None,
    rhs: str | None,
    columns: str | None,
    header: bool | None,
    decimal: str | None,
    tol: float,
    max_iterations: int | None,
    **shared: Any,
) -> None:
    """Solve MATRIX · x = RHS by conjugate gradients.

    MATRIX is symmetric and positive definite, in a Matrix Market file, a .npz of scipy.sparse.save_npz, a
    table such as a .csv, or an array such as a .npy. RHS is a .mtx file, a table or an array, and all ones if
    it is left out. With no files, it solves a seeded system. The exit status is 1 if it does not converge.
    """
    session = _job.Session(**shared)
    job = Solve(
        conduction(_SEEDED_SIDE, _job.SEED) if matrix is None else matrix,
        rhs,
        tol,
        max_iterations,
        Options(columns, header, decimal),
    )
    found = session.run(
        job, [matrix and os.path.expanduser(matrix), *job.rhs.paths], _OUT, lambda found: found.x
    )
    origin = "seeded" if matrix is None else f"from {matrix}"
    session.summarise(
        Matrix=f"{len(found.x):,} rows and {job.matrix.nnz:,} entries, {origin}",
        RHS="all ones" if rhs is None else f"from {rhs}",
        Iterations=f"{found.iterations:,}, {'converged' if found.converged else 'not converged'}",
        Residual=f"{found.residual:.3g}, as |b - Ax| / |b|",
    )
    if not found.converged:
        spent = found.iterations >= job.limit
        raise click.ClickException(
            f"did not converge: the residual is {found.residual:.3g} and --tol is {tol:g}. "
            + ("Raise --max-iterations" if spent else "The matrix is too near singular for that in float64")
        )
