"""`tensorrelay run kmeans`."""

from typing import Any

import click
import numpy as np

import tensorrelay as tr
from tensorrelay.cli import _job, _options
from tensorrelay.jobs._kmeans import KMeans
from tensorrelay.jobs._seeded import blobs
from tensorrelay.jobs._table import Options

_OUT = "clusters.npz"
_SEEDED_ROWS, _SEEDED_COLUMNS, _SEEDED_CLUSTERS = 200_000, 32, 16


@click.command()
@click.argument("data", required=False)
@click.option("--clusters", type=_options.COUNT, metavar="K", help="How many.  [required with DATA]")
@_job.table("DATA")
@click.option("--init", metavar="FILE", help="The centres to start from.  [default: k-means++]")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="For k-means++.")
@click.option("--tol", default=1e-4, help="Stop when the centres move less, as a share of the variance.")
@click.option("--max-iterations", type=_options.COUNT, default=300, help="Stop then in any case.")
@_job.options("A .npz of `centres`, `labels` and `inertia`.", _OUT)
def kmeans(
    data: str | None,
    clusters: int | None,
    columns: str | None,
    header: bool | None,
    decimal: str | None,
    init: str | None,
    seed: int,
    tol: float,
    max_iterations: int,
    **shared: Any,
) -> None:
    """Cluster the rows of DATA by Lloyd's k-means.

    DATA is .npy, .npz, .safetensors, Zarr, HDF5, Parquet or .mtx, or a table such as a .csv. A folder or a
    quoted glob is joined, and FILE:NAME picks one array of several.
    With no file, it clusters seeded random data.
    """
    session = _job.Session(**shared)
    if data is not None and clusters is None:
        raise tr.UsageError("--clusters is missing: say how many clusters to find")
    rows = blobs(_SEEDED_ROWS, _SEEDED_COLUMNS, _SEEDED_CLUSTERS, _job.SEED) if data is None else data
    job = KMeans(
        rows, clusters or _SEEDED_CLUSTERS, init, seed, tol, max_iterations, Options(columns, header, decimal)
    )
    found = session.run(
        job,
        [*job.data.paths, *(job.init.paths if job.init else ())],
        _OUT,
        lambda found: {"centres": found.centres, "labels": found.labels, "inertia": found.inertia},
    )
    sizes, (height, width) = np.bincount(found.labels, minlength=job.clusters), job.data.shape
    ending = "converged" if found.converged else "not converged: raise --max-iterations"
    session.summarise(
        Data=f"{height:,} x {width:,} {job.data.dtype}, {'seeded' if data is None else f'from {data}'}",
        Clusters=f"{job.clusters:,}, of {sizes.min():,} to {sizes.max():,} rows",
        Iterations=f"{found.iterations:,}, {ending}",
        Inertia=f"{found.inertia:.7g}",
    )
