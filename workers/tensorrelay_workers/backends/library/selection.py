"""Order statistics along the last axis. A *rank* is a position in the sorted line, and NaN sorts last.

A line that is split is a sorted *run* on each worker. Every `step`-th value of a run is a *sample*. A
sample's place among all samples bounds its place in the line, so the samples narrow a rank down to one
*window* of each run, and only those windows have to travel.
"""

import numpy as np

from tensorrelay_workers.backends.library.base import Array, Library
from tensorrelay_workers.backends.library.ordering import sort_keys


def select(library: Library, lines: Array, ranks: Array, out: Array) -> None:
    """It reorders `lines`, which are contiguous."""
    for rows in library.pieces(lines.shape[:-1], max(lines.shape[-1], ranks.shape[-1])):
        library.arrange(lines[rows], ranks[rows])
        out[rows] = library.xp.take_along_axis(lines[rows], ranks[rows], -1)


def sample(library: Library, runs: Array, samples: Array, length: int, *, step: int) -> None:
    """Sorts the first `length` values of each run in place, and pads it with the value that sorts last."""
    runs[..., length:].fill(np.nan if runs.dtype.kind == "f" else np.iinfo(runs.dtype).max)
    for rows in library.pieces(runs.shape[:-1], length) if length else ():
        library.arrange(runs[rows][..., :length], None)
    samples[...] = runs[..., step - 1 : step * samples.shape[-1] : step]


def narrow(
    library: Library,
    runs: Array,
    samples: Array,
    ranks: Array,
    windows: Array,
    remaining: Array,
    own: int,
    *,
    step: int,
    members: int,
) -> None:
    """For each rank, this run's window, and the rank that the same value has among all runs' windows.

    `samples` are those of all members one after another, and `own` is this run's place among them.
    """
    xp, width = library.xp, windows.shape[-1]
    for rows in library.pieces(runs.shape[:-1], samples.shape[-1] + ranks.shape[-1] * width):
        # By keys, so that every kind of device breaks ties alike.
        keys = sort_keys(xp, samples[rows].view(f"u{runs.itemsize}"), runs.dtype.name, False)
        is_own = (library.order(keys, stable=True) // (samples.shape[-1] // members) == own).astype("int64")
        # So many of the least samples, and the values before them in their runs, are no greater than the
        # answer.
        passed = xp.maximum(ranks[rows] - (members - 1) * (step - 1), 0) // step
        starts = xp.take_along_axis(xp.cumsum(is_own, -1) - is_own, passed, -1) * step
        windows[rows] = xp.take_along_axis(runs[rows][..., None, :], starts[..., None] + xp.arange(width), -1)
        remaining[rows] = ranks[rows] - passed * step
