"""The two passes of Lloyd's iteration on a GPU. Neither writes anything the size of rows times clusters."""

from typing import Any

import tensorrelay as tr
from tensorrelay.jobs._cuda import C_TYPES, kernel

_THREADS, _WARP, _SIDE = 128, 32, 8
_BLOCKS = 1536
"""About twice what the largest cards run at once. It is fixed so that a sum's order is the same on any."""
_SHORTEST_RUN = 512


def assign(ex: tr.Executor, x: Any, centres: Any, halves: Any, labels: Any) -> None:
    """On one worker. `halves` are those of the centres' squared lengths, or None to go by differences."""
    across = 4 if len(centres) <= 4 * _SIDE else 8
    types = {"DATA": C_TYPES[x.dtype.name], "REAL": C_TYPES[centres.dtype.name]}
    nearest = kernel(
        ex, "nearest", **types, BY_DIFFERENCES=int(halves is None), ACROSS=across, THREADS=_THREADS
    )
    tensors = x, centres, centres if halves is None else halves, labels
    blocks = -(-len(x) // (_THREADS // across * _SIDE))
    ex.launch(nearest, *tensors, len(x), *centres.shape, grid=blocks, block=_THREADS)


def runs(rows: int, clusters: int, dim: int) -> int:
    """Into how many runs `totals` should cut that many rows."""
    return max(1, min(_BLOCKS // _blocks_a_run(clusters, dim), rows // _SHORTEST_RUN))


def totals(ex: tr.Executor, x: Any, labels: Any, out: Any) -> None:
    """On one worker. `out` is float64 (runs, clusters, columns + 1): each run's sums, and then its sizes."""
    (count, clusters, _), dim = out.shape, x.shape[1]
    summing = kernel(ex, "totals", DATA=C_TYPES[x.dtype.name], THREADS=_THREADS)
    blocks = count * _blocks_a_run(clusters, dim)
    ex.launch(summing, x, labels, out, len(x), clusters, dim, count, grid=blocks, block=_THREADS)


def _blocks_a_run(clusters: int, dim: int) -> int:
    return -(-clusters // _WARP) * -(-dim // _WARP)
