"""`tensorrelay bench`. A benchmark is imported only when it runs, because its peers are slow to import."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

import click
from click.core import ParameterSource
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tensorrelay._text import UNLIMITED_WIDTH, plain
from tensorrelay.bench import _document, _plot
from tensorrelay.bench._hardware import alike
from tensorrelay.bench._measure import HEADINGS, Report, require_peers
from tensorrelay.cli import _options, _output
from tensorrelay.cli._options import COUNT

_FOLDER = "bench-report"
_SCALING_SET = ("replay", "metg", "scaling", "devices")
_PLOTTED = {"metg", "scaling", "devices"}

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
_repeats = click.option("--repeats", type=COUNT, default=5, help="Samples of each contender.")


def _reporting(default: str) -> Callable[[Any], Any]:
    """The options of the scaling set, and of each of its parts."""
    address = click.option("--address", metavar="ADDRESS", help="A Ray cluster to measure.")
    out = click.option(
        "--out", metavar="DIR", help=f"Where report.html, report.json and the plots go.  [default: {default}]"
    )
    repeats = click.option("--repeats", type=COUNT, default=3, help="Samples of each contender.")
    return lambda command: address(out(repeats(_json(command))))


_part = _reporting("no files")


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND [ARGS]...]")
@_options.device
@_reporting(f"{_FOLDER}, numbered if that exists")
@click.pass_context
def bench(ctx: click.Context, /, *, out: str | None, as_json: bool, **options: Any) -> None:
    """Measure Tensorrelay beside its peers.

    With no command, this runs replay, metg, scaling and devices, and writes a report with plots. That takes
    about seven minutes on two cores.

    A missed target is shown in the report. Only a wrong result makes the command fail.
    """
    if ctx.invoked_subcommand is not None:
        for option in ctx.command.params:
            if ctx.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE:
                ctx.fail(f"{option.opts[0]} before {ctx.invoked_subcommand} has no effect; put it after")
        return
    require_peers("bench", *(peer for name in _SCALING_SET for peer in _module(name).PEERS))
    parts = {}
    for name in _SCALING_SET:
        defaults = bench.commands[name].make_context(name, [], ctx).params
        parts[name] = {key: options.get(key, defaults[key]) for key in defaults.keys() - {"out", "as_json"}}
    reports = _measure(parts, _output.unused(_FOLDER) if out is None else out, as_json)
    if as_json:
        click.echo(json.dumps(_document.as_json(reports), indent=2))


@bench.command()
@_options.device
@_part
def replay(**options: Any) -> None:
    """A replayed op, and tensors passed between workers, against NumPy and Ray."""
    _run("replay", **options)


@bench.command()
@click.option("--workers", type=click.IntRange(min=2), default=2, metavar="N", help="The graph's width.")
@_part
def metg(**options: Any) -> None:
    """Task Bench's shortest efficient task, against Ray and Dask."""
    _run("metg", **options)


@bench.command()
@click.option("--workers", type=COUNT, metavar="N", help="The most workers.  [default: one a GPU, or a core]")
@click.option("--megabytes", type=COUNT, default=256, help="The size of each job's whole input.")
@_options.device
@_part
def scaling(**options: Any) -> None:
    """Strong and weak scaling of the four jobs, against Faiss, Dask, NumPy and SciPy."""
    _run("scaling", **options)


@bench.command()
@click.option("--workers", type=click.IntRange(min=2), default=16, metavar="N", help="The most devices.")
@_part
def devices(**options: Any) -> None:
    """Weak scaling on simulated devices, whose kernels take time but no CPU."""
    _run("devices", **options)


@bench.command()
@click.option(
    "--side",
    "sides",
    type=click.IntRange(min=4),
    multiple=True,
    default=(65, 257, 1025),
    metavar="N",
    help="Of a cavity's grid.",
)
@click.option("--steps", type=COUNT, default=5000, help="Iterations of the short loops.")
@click.option("--layers", type=COUNT, default=6, help="Of the transformer.")
@click.option("--tokens", type=COUNT, default=30, help="Tokens in a sample.")
@click.option("--workers", type=click.IntRange(min=2), default=8, metavar="N", help="For an operator's cost.")
@_repeats
@_json
def loops(**options: Any) -> None:
    """Plain loops against NumPy: a cavity, conjugate gradients, a regression and a transformer."""
    _run("loops", **options)


@bench.command()
@click.option("--examples", default="examples", metavar="DIR", help="The folder of the five programs.")
@click.option(
    "--only",
    type=click.Choice(["spectral", "randomized_svd", "cleaning", "nbody", "pricing"]),
    multiple=True,
    help="Run just this one.",
)
@click.option("--megabytes", type=COUNT, default=256, help="The size of each one's largest array.")
@click.option("--workers", type=COUNT, default=2, metavar="N", help="CPU workers.")
@click.option("--repeats", type=COUNT, default=3, help="Samples of each contender.")
@_json
def programs(**options: Any) -> None:
    """Whole NumPy programs with one import changed, against NumPy and Dask Array."""
    _run("programs", **options)


@bench.command()
@click.option("--megabytes", type=COUNT, default=2000, help="The size of the array.")
@click.option("--workers", type=COUNT, default=2, metavar="N", help="CPU workers.")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    help="Where the files are made.  [default: the temporary one]",
)
@click.option("--repeats", type=COUNT, default=3, help="Samples of each contender.")
@_json
def load(**options: Any) -> None:
    """Loading Zarr and Parquet into the workers, against Dask, and the driver's memory meanwhile."""
    _run("load", **options)


@bench.command()
@click.option("--megabytes", type=click.IntRange(min=16), default=128, help="Each worker's memory_limit.")
@click.option("--workers", type=COUNT, default=2, metavar="N", help="CPU workers.")
@click.option(
    "--spill-dir",
    type=click.Path(exists=True, file_okay=False, writable=True),
    metavar="DIR",
    help="Where CPU workers spill.  [default: the temporary folder]",
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="What to measure.")
@click.option("--repeats", type=COUNT, default=3, help="Samples of each contender.")
@_json
def spill(**options: Any) -> None:
    """A loop over more than memory_limit, against Dask Array or a GPU's bus."""
    _run("spill", **options)


@bench.command()
@click.option("--ops", type=COUNT, default=50_000, help="Ops in a chain. Slower peers run fewer.")
@click.option("--memory-ops", type=COUNT, default=1_000_000, help="Ops that each make and drop a tensor.")
@_repeats
@_options.device
@_json
def dispatch(**options: Any) -> None:
    """The cost of an op, against Ray calls and Compiled Graphs."""
    _run("dispatch", **options)


@bench.command()
@click.option("--workers", type=click.IntRange(min=2), default=16, metavar="N", help="The most workers.")
@click.option("--steps", type=COUNT, default=500, help="Steps in a sample.")
@_repeats
@_json
def sharding(**options: Any) -> None:
    """The driver's cost on split tensors as workers are added, and what a stencil sends."""
    _run("sharding", **options)


@bench.command()
@click.option(
    "--side", type=click.IntRange(min=128), default=8192, metavar="N", help="The side of the matrices."
)
@click.option(
    "--only", multiple=True, metavar="TEXT", help="Just the rows whose name has this. It may be repeated."
)
@click.option("--steps", type=COUNT, default=2000, help="Steps in a sample of a loop.")
@click.option("--repeats", type=COUNT, default=3, help="Samples of each contender.")
@click.option(
    "--device",
    type=click.Choice(["cuda", "cpu"]),
    default="cuda",
    help="cpu only tries the benchmark itself.",
)
@_json
def gpu(*, side: int, **options: Any) -> None:
    """Ops and programs on one GPU, against CuPy and, if installed, PyTorch, torch.compile and JAX."""
    if side % 128:
        raise click.BadParameter(f"{side} is no multiple of 128", param_hint="--side")
    _run("gpu", side=side, **options)


@bench.command()
@click.option("--mib", type=COUNT, help="MiB in each tensor.  [default: 64, or 512 on a GPU]")
@click.option("--matrix", type=COUNT, default=4096, help="The side of the matrices, on a GPU.")
@_repeats
@_options.device
@_json
def kernels(**options: Any) -> None:
    """Compiled kernels, against NumPy or CuPy and a plain copy."""
    _run("kernels", **options)


@bench.command()
@click.option("--mib", type=COUNT, default=64, help="MiB in each tensor.")
@click.option("--expressions", type=COUNT, default=5000, help="Small expressions, for the driver's cost.")
@_repeats
@_options.device
@_json
def fusion(**options: Any) -> None:
    """Fused expressions, against NumPy and numexpr or CuPy."""
    _run("fusion", **options)


@bench.command()
@click.option("--rows", type=click.IntRange(min=100), default=500_000, help="Vectors in the corpus.")
@click.option("--dim", type=click.IntRange(min=16), default=384, help="Dimensions of a vector.")
@click.option("--queries", type=COUNT, default=256, help="Queries in the batch.")
@_repeats
@_options.workers
@_options.device
@_json
def search(**options: Any) -> None:
    """The search job, against Faiss."""
    _run("search", **options)


@bench.command()
@click.option("--megabytes", type=COUNT, default=256, help="The size of each job's input.")
@click.option("--repeats", type=COUNT, default=3, help="Samples of each contender.")
@_options.device
@_json
def jobs(**options: Any) -> None:
    """k-means, heat and conjugate gradients, against Dask Array, NumPy and SciPy."""
    _run("jobs", **options)


@bench.command()
@click.option("--megabytes", type=COUNT, default=1000, help="The size of the upload and of the read.")
@click.option("--repeats", type=COUNT, default=3, help="Uploads and reads. The worst tick of all counts.")
@_options.device
@_json
def latency(**options: Any) -> None:
    """How late an event loop runs during transfers and a compile."""
    _run("latency", **options)


@bench.command()
@click.option(
    "--workers", type=COUNT, default=8, metavar="N", help="How many workers. The targets are for 8."
)
@click.option("--repeats", type=COUNT, default=3, help="Starts of each kind.")
@_options.device
@_json
def coldstart(**options: Any) -> None:
    """The first results of a cold and a warm cluster, against workers that share no kernels."""
    _run("coldstart", **options)


def _run(name: str, *, as_json: bool, out: str | None = None, **options: Any) -> None:
    (report,) = _measure({name: options}, out, as_json)
    if as_json:
        click.echo(json.dumps(report.as_json(), indent=2))


def _module(name: str) -> Any:
    return importlib.import_module(f"tensorrelay.bench._{name}")


def _measure(parts: dict[str, dict[str, Any]], out: str | None, as_json: bool) -> list[Report]:
    """The files are written after each part, so that a later failure keeps what was measured."""
    reports: list[Report] = []
    made = out is not None and not os.path.lexists(out)
    if out is not None:
        if _PLOTTED & parts.keys():
            _plot.require_matplotlib()
        _output.make_folder(out)
    try:
        for name, options in parts.items():
            click.echo(f"Measuring {name}", err=True)
            # Ray relays its actors' messages to standard output, which belongs to the report.
            with redirect_stdout(sys.stderr):
                reports.append(_module(name).run(**options))
            if not as_json:
                _show(reports[-1])
            if out is not None:
                for file, text in _document.files(reports).items():
                    with _output.replacing(os.path.join(out, file)) as stream:
                        stream.write(text.encode())
    finally:
        if out is not None and reports:
            click.echo(f"Wrote {os.path.join(out, _document.PAGE)}", err=True)
        elif out is not None and made:
            with suppress(OSError):
                os.rmdir(out)
    return reports


def _show(report: Report) -> None:
    columns = (Column(name, justify="right" if at in (1, 3) else "left") for at, name in enumerate(HEADINGS))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in report.rows:
        table.add_row(*map(plain, row.cells()))
    width = None if sys.stdout.isatty() else UNLIMITED_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(table)
    others = [{"nodes": n, **kind} for n, kind in alike(report.nodes) if len(report.nodes) > 1]
    for line in (*report.notes, *map(_document.facts, (report.settings, report.machine, *others))):
        console.print(plain(line), style="dim")
