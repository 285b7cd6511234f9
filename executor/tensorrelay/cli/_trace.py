"""`--trace`, which every job takes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click

import tensorrelay as tr
from tensorrelay._text import plain
from tensorrelay.cli import _output

option = click.option(
    "--trace", metavar="FILE", help="Write a timeline for Perfetto, and say where the time went."
)


def check(path: str | None, inputs: Iterable[str], out: str | None) -> None:
    if path is not None:
        _output.check_writable(path, inputs, "--trace")
        if out is not None and os.path.realpath(path) == os.path.realpath(out):
            raise tr.UsageError(f"--trace {path}: is also the job's output; choose another name")


@contextmanager
def tracing(ex: tr.Executor, path: str | None) -> Iterator[None]:
    if path is None:
        yield
        return
    trace, has_answer = ex.trace(path), False
    ending = f"The timeline is in {path}."
    try:
        with trace:
            yield
            has_answer = True
    except tr.UsageError as error:
        if not has_answer:
            raise
        # A disk that has filled up meanwhile must not cost the job its answer.
        ending = f"Warning: {error}"
    click.echo(f"\n{trace.summary}\n{plain(ending)}\n", err=True)
