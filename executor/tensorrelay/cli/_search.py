"""`tensorrelay run search`."""

import time
from typing import Any

import click
import numpy as np

import tensorrelay as tr
from tensorrelay._text import columns, count
from tensorrelay.cli import _options, _output, _trace
from tensorrelay.cli._progress import showing_progress
from tensorrelay.jobs import Hits, SearchIndex
from tensorrelay.jobs._metrics import METRICS, MetricName
from tensorrelay.jobs._sources import open_corpus, open_queries
from tensorrelay.jobs._vectors import Vectors

_DEFAULT_OUT = "hits.npz"
_SEED, _SEEDED_ROWS, _SEEDED_QUERIES, _SEEDED_DIM = 0, 100_000, 1_000, 384
_HITS_SHOWN = 3


@click.command()
@click.argument("corpus", required=False)
@click.argument("queries", required=False)
@click.option("--top", type=_options.COUNT, default=10, metavar="K", help="Hits for each query.")
@click.option(
    "--out",
    metavar="FILE",
    help=f"A .npz of `indices` and `scores`, best first.  [default: {_DEFAULT_OUT}; none for seeded data]",
)
@click.option(
    "--metric",
    type=click.Choice(list(METRICS)),
    default="ip",
    help="Inner product, cosine similarity, or squared Euclidean distance.",
)
@click.option("--int8", is_flag=True, help="Round the corpus to a byte a value: a quarter of the memory.")
@_trace.option
@_options.cluster
def search(
    corpus: str | None,
    queries: str | None,
    top: int,
    out: str | None,
    metric: MetricName,
    int8: bool,
    trace: str | None,
    **cluster: Any,
) -> None:
    """Find each query's nearest rows of CORPUS, exactly.

    CORPUS and QUERIES hold a vector a row, as .npy, .npz, .safetensors, Zarr, HDF5, Parquet, .fvecs, .bvecs,
    .fbin or .u8bin, or as a table such as a .csv. A folder or a quoted glob is joined, and FILE:NAME picks
    one array of several. With no files, it searches seeded random data.
    """
    began = time.perf_counter()
    if corpus is None:
        rows, wanted = _seeded()
    elif queries is None:
        raise tr.UsageError("QUERIES is missing: give a corpus and queries, or neither for seeded data")
    else:
        rows = open_corpus(corpus)
        wanted = open_queries(queries, rows)
        out = _DEFAULT_OUT if out is None else out
    inputs = [*rows.paths, *wanted.paths]
    if out is not None:
        _output.check_writable(out, inputs)
    _trace.check(trace, inputs, out)
    if corpus is None:
        click.echo(f"No files given, so this searches seeded random data (seed {_SEED}).")

    click.echo("Starting workers", err=True)
    with tr.Executor(**cluster) as ex:
        with _trace.tracing(ex, trace):
            with showing_progress() as progress:
                started = time.perf_counter()
                index = SearchIndex(ex, rows, metric=metric, int8=int8, progress=progress)
                loaded = time.perf_counter()
                hits = index.search(wanted, top=top)
                searched = time.perf_counter()
            # Before the timeline, which must not take the disk's last room from the answer.
            if out is not None:
                _output.write(out, hits)
        kernels = _kernels(ex)
        place = f"{_options.devices(ex)} worker{'s' * (len(ex.workers) != 1)}"

    ended, kept = time.perf_counter(), hits.indices.shape[1]
    summary = {
        "Corpus": f"{rows.rows:,} x {rows.dim:,} {rows.dtype.name}{', as int8' if int8 else ''} on {place}",
        "Queries": f"{wanted.rows:,}, top {kept:,} by {metric}"
        + (f" (the corpus has fewer than {top:,} rows)" if kept < top else ""),
        "Time": f"{ended - began:.1f} s: start {started - began:.1f} s, load {loaded - started:.2f} s, "
        f"search {searched - loaded:.2f} s, finish {ended - searched:.1f} s",
        "Speed": f"{wanted.rows / (searched - loaded):,.1f} queries/s",
        "Kernels": kernels,
        "Query 0": _first_hits(hits) if wanted.rows else None,
        "Wrote": None if out is None else click.format_filename(out),
    }
    click.echo("\n".join(columns((name, text) for name, text in summary.items() if text is not None)))


def _seeded() -> tuple[Vectors, Vectors]:
    random = np.random.default_rng(_SEED)
    rows = open_corpus(random.standard_normal((_SEEDED_ROWS, _SEEDED_DIM), np.float32))
    return rows, open_queries(random.standard_normal((_SEEDED_QUERIES, _SEEDED_DIM), np.float32), rows)


def _kernels(ex: tr.Executor) -> str:
    try:
        stats = ex.stats().result()
    except tr.WorkerLostError:
        return "not counted: a worker was lost after the search"
    faults = f", {count(stats.cache_faults, 'cache fault')}" if stats.cache_faults else ""
    return f"{stats.compiles} compiled, {stats.cache_hits} shared{faults}"


def _first_hits(hits: Hits) -> str:
    pairs = zip(hits.indices[0, :_HITS_SHOWN], hits.scores[0, :_HITS_SHOWN], strict=True)
    more = ", ..." if hits.indices.shape[1] > _HITS_SHOWN else ""
    return ", ".join(f"row {index} ({score:.4g})" for index, score in pairs) + more
