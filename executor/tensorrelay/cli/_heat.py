"""`tensorrelay run heat`."""

from typing import Any

import click

import tensorrelay as tr
from tensorrelay.cli import _job
from tensorrelay.jobs._heat import Heat
from tensorrelay.jobs._seeded import plate
from tensorrelay.jobs._table import Options

_OUT = "heat.npy"
_SEEDED_SIDE = 1024


@click.command()
@click.argument("grid", required=False)
@click.option(
    "--size", type=click.IntRange(min=3), help=f"The seeded grid's side.  [default: {_SEEDED_SIDE}]"
)
@_job.table("GRID")
@click.option("--steps", type=click.IntRange(min=0), default=1000, help="Time steps.")
@click.option("--rate", default=0.2, help="Diffusivity times the time step over the squared spacing.")
@_job.options("A .npy of the last grid.", _OUT)
def heat(
    grid: str | None,
    size: int | None,
    columns: str | None,
    header: bool | None,
    decimal: str | None,
    steps: int,
    rate: float,
    **shared: Any,
) -> None:
    """Let heat spread over GRID, whose edges keep their temperature.

    GRID is .npy, .npz, .safetensors, Zarr, HDF5, Parquet or .mtx, or a table such as a .csv. A folder or a
    quoted glob is joined, and FILE:NAME picks one array of several.
    With no file, it starts from a seeded random grid.
    """
    session = _job.Session(**shared)
    if grid is not None and size is not None:
        raise tr.UsageError("--size is for the seeded grid: leave it out, or leave out GRID")
    job = Heat(
        plate(size or _SEEDED_SIDE, _job.SEED) if grid is None else grid,
        steps,
        rate,
        Options(columns, header, decimal),
    )
    last = session.run(job, job.grid.paths, _OUT, lambda last: last)
    origin = "seeded" if grid is None else f"from {grid}"
    session.summarise(
        Grid=f"{len(last):,} x {last.shape[1]:,} {last.dtype}, {origin}",
        Steps=f"{steps:,} at rate {rate:g}",
        Result=f"from {last.min():.6g} to {last.max():.6g}, mean {last.mean():.6g}",
    )
