"""What the commands of the iterative jobs share: options, the run, the output file and the summary."""

import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

import tensorrelay as tr
from tensorrelay import _text
from tensorrelay.cli import _options, _output, _trace
from tensorrelay.cli._progress import showing_progress
from tensorrelay.jobs._resume import Job, Run

SEED = 0

_Answer = TypeVar("_Answer")
_Command = TypeVar("_Command", bound=Callable[..., None])


def options(contents: str, default: str) -> Callable[[_Command], _Command]:
    """The options that `Session` takes."""
    return _options.together(
        click.option(
            "--out",
            metavar="FILE",
            help=f"{contents}  [default: {default}, numbered if that exists; none for seeded data]",
        ),
        click.option(
            "--checkpoint", metavar="DIR", help="Save there now and then, to survive a lost worker or a kill."
        ),
        _trace.option,
        _options.cluster,
    )


def table(name: str) -> Callable[[_Command], _Command]:
    columns = click.option(
        "--columns",
        metavar="LIST",
        help=f"The columns to read of a table {name}, by name or by number from 1: x,y or 1-4,6.",
    )
    header = click.option(
        "--header/--no-header", default=None, help="Whether a line names its columns, if that is in doubt."
    )
    decimal = click.option(
        "--decimal", type=click.Choice([".", ","]), help="Its decimal mark. The other may mark thousands."
    )
    return lambda command: columns(header(decimal(command)))


class Session:
    def __init__(self, out: str | None, checkpoint: str | None, trace: str | None, **cluster: Any) -> None:
        self.out = out
        self.checkpoint = checkpoint
        self._trace = trace
        self._cluster = cluster
        self._began = time.perf_counter()
        self._facts: dict[str, str] = {}

    def run(
        self,
        job: Job[_Answer],
        inputs: Iterable[str | None],
        default_out: str,
        arrays: Callable[[_Answer], _output.Arrays],
    ) -> _Answer:
        """`inputs` are the files that the job reads, and None for each that was not given."""
        paths = [path for path in inputs if path is not None]
        if self.out is not None or paths:
            _output.check_writable(_output.unused(default_out) if self.out is None else self.out, paths)
        _trace.check(self._trace, paths, self.out)
        click.echo("Starting workers", err=True)
        with tr.Executor(**self._cluster) as ex:
            started = time.perf_counter()
            with _trace.tracing(ex, self._trace):
                with showing_progress() as progress:
                    run = Run(ex, job, self.checkpoint, progress)
                    answer = run.finish()
                took = time.perf_counter() - started
                # Before the timeline, which must not take the disk's last room from the answer.
                if self.out is not None:
                    _output.write_arrays(self.out, arrays(answer))
                elif paths:
                    self.out = _output.write_new(default_out, arrays(answer))
            self._facts = {
                "Workers": _options.devices(ex),
                "Time": f"start {started - self._began:.1f} s, {job.name} {took:.2f} s",
            }
            if run.resumed_at is not None:
                self._facts["Resumed"] = f"from step {run.resumed_at:,}"
        return answer

    def summarise(self, **facts: Any) -> None:
        wrote = {} if self.out is None else {"Wrote": self.out}
        rows = ((name, click.format_filename(text)) for name, text in (facts | self._facts | wrote).items())
        click.echo("\n".join(_text.columns(rows)))
