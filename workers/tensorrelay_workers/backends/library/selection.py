"""Order statistics along the last axis. A *rank* is a position in the sorted line, and NaN sorts last.

A line that is split is a sorted *run* on each worker. Every `step`-th value of a run is a *sample*. A
sample's place among all samples bounds its place in the line, so the samples narrow a rank down to one
*window* of each run, and only those windows have to travel.

A run need be in order only around the answer. So on the CPU each worker first selects a *guess*, at the same
fraction of its own run. The answer lies between the least and the greatest guess, and only that is sorted.
"""

import numpy as np

from tensorrelay_workers.backends.library.base import Array, Library
from tensorrelay_workers.backends.library.ordering import sort_keys


def select(library: Library, lines: Array, ranks: Array, out: Array) -> None:
    """It reorders `lines`."""
    for rows in library.pieces(lines.shape[:-1], max(lines.shape[-1], ranks.shape[-1])):
        library.arrange(lines[rows], ranks[rows])
        out[rows] = library.xp.take_along_axis(lines[rows], ranks[rows], -1)


def guess(library: Library, runs: Array, ranks: Array, out: Array, length: int, *, total: int) -> None:
    """For the CPU. Of the line's `total` values, a run starts with `length`."""
    if length:
        select(
            library, runs[..., :length], (ranks.astype(object) * length // total).astype("int64"), out[..., 0]
        )
    else:
        out.fill(_last(out))


def sort_near(library: Library, runs: Array, guesses: Array, length: int) -> None:
    """For the CPU. `guesses` has all members' for each rank."""
    ordered = np.sort(guesses)
    for at in np.ndindex(runs.shape[:-1]):
        rest = runs[at][:length]
        for low, high in _merged(np.sort(ordered[at][:, 0]), np.sort(ordered[at][:, -1])):
            rest = rest[_move_first(rest, rest < low if low == low else rest == rest) :]
            between = _move_first(rest, rest <= high) if high == high else len(rest)
            rest[:between].sort()
            rest = rest[between:]


def _merged(lows: Array, highs: Array) -> list[Array]:
    """Joins the intervals that overlap, as those of neighbouring ranks do. Each costs passes over the run."""
    intervals: list[Array] = []
    for low, high in zip(lows, highs, strict=True):
        joins = intervals and low <= intervals[-1][1]
        intervals.append((intervals.pop()[0] if joins else low, high))
    return intervals


def _move_first(line: Array, is_first: Array) -> int:
    """Gives how many there are. After a guess, few of them are out of place."""
    count = int(np.count_nonzero(is_first))
    if 16 * np.count_nonzero(is_first[count:]) > len(line):
        line.partition(count)
    else:
        early, late = np.flatnonzero(~is_first[:count]), np.flatnonzero(is_first[count:]) + count
        line[early], line[late] = line[late], line[early]
    return count


def _last(values: Array) -> float:
    return np.nan if values.dtype.kind == "f" else int(np.iinfo(values.dtype).max)


def sample(library: Library, runs: Array, samples: Array, length: int, *, step: int, sorts: bool) -> None:
    """Pads each run, from `length` on, with the value that sorts last."""
    runs[..., length:].fill(_last(runs))
    for rows in library.pieces(runs.shape[:-1], length) if length and sorts else ():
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
