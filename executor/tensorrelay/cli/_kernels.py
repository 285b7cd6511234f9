"""`tensorrelay kernels`: the built-in kernels, with no Ray."""

import dataclasses
import json

import click

import tensorrelay as tr
from tensorrelay._text import columns
from tensorrelay_workers.kernels import builtins

_HEADINGS = ("ID", "NAME", "VERSION", "PRECISION", "TARGET", "FLOPS", "TAGS")


@click.command()
@click.option("--name", metavar="TEXT", help="A part of the name, in any letter case.")
@click.option("--precision", type=click.Choice(tr.KernelPrecision, case_sensitive=False), help="The dtype.")
@click.option("--target", type=click.Choice(tr.KernelTarget, case_sensitive=False), help="Where it runs.")
@click.option("--tag", metavar="TAG", help="One whole tag.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
def kernels(
    name: str | None,
    precision: tr.KernelPrecision | None,
    target: tr.KernelTarget | None,
    tag: str | None,
    as_json: bool,
) -> None:
    """List the built-in kernels that match every filter given."""
    registry = tr.TensorKernelRegistry()
    builtins.install(registry)
    found = [
        dataclasses.asdict(kernel) | {"precision": kernel.precision.name, "target": kernel.target.name}
        for kernel in registry.lookup(tr.KernelQuery(name, precision, target, tag))
    ]
    if as_json:
        click.echo(json.dumps(found, indent=2))
    elif not found:
        click.echo("No kernel matches.")
    else:
        cells = ((kernel | {"tags": ", ".join(kernel["tags"])}).values() for kernel in found)
        click.echo("\n".join(columns([_HEADINGS, *([*map(str, row)] for row in cells)])))
