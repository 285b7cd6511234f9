"""Options that several commands share."""

import click

COUNT = click.IntRange(min=1)

device = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where the tensors live."
)
workers = click.option(
    "--workers", type=COUNT, metavar="N", help="How many workers.  [default: one a GPU, or CPU workers]"
)
