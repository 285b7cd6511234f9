"""The command tree, and how a command ends."""

from typing import Any

import click

import tensorrelay as tr
from tensorrelay._text import plain
from tensorrelay.cli._bench import bench
from tensorrelay.cli._cache import cache
from tensorrelay.cli._doctor import doctor
from tensorrelay.cli._heat import heat
from tensorrelay.cli._kernels import kernels
from tensorrelay.cli._kmeans import kmeans
from tensorrelay.cli._search import search
from tensorrelay.cli._solve import solve
from tensorrelay.cli._status import status

_INTERRUPTED = 130


class _Root(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except tr.UsageError as error:
            raise click.ClickException(plain(str(error))) from error
        except tr.Error as error:
            # These carry a compiler's log or a worker's traceback, which a report of the fault needs.
            raise click.ClickException(f"{type(error).__name__}: {error}") from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED)


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="tensorrelay")
def main() -> None:
    """A Ray cluster with the programming model of one GPU."""


@main.group()
def run() -> None:
    """Run a job."""


run.add_command(heat)
run.add_command(kmeans)
run.add_command(search)
run.add_command(solve)
main.add_command(bench)
main.add_command(cache)
main.add_command(doctor)
main.add_command(kernels)
main.add_command(status)
