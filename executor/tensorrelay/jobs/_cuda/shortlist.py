"""A search's second step on a GPU, so that neither the tiles' nominees nor their rows go to the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorrelay as tr
from tensorrelay.jobs import _on_worker
from tensorrelay.jobs._cuda import kernel

_METRICS = ("ip", "cosine", "l2")
"""In the order of the kernel's enum."""
_WARPS, _WARP = 8, 32


def shortlist(
    ex: tr.Executor,
    tensors: Mapping[str, Any],
    tiles: Sequence[tuple[int, Any, Any]],
    queries: Any,
    width: int,
    metric: str,
    direction: Any,
) -> tr.Token[_on_worker.Candidates]:
    """As `_on_worker.shortlist`, from tensors on one worker. All tiles but the last are alike in size."""
    rows, (firsts, values, found) = tensors["rows"], zip(*tiles, strict=True)
    scanned, nominees = (tr.concat(each, axis=1) if len(tiles) > 1 else each[0] for each in (values, found))
    best, places = ex.topk(scanned, min(width, len(rows)))
    indices, scores = (ex.zeros(places.shape, dtype=each, on=rows.worker) for each in ("int64", "float64"))
    # A pointer cannot be null, so the rows stand in for what the kernel will not read.
    directed = (False, rows, rows) if direction is None else (True, tensors["along float64"], direction)
    ex.launch(
        kernel(ex, "rescore"),
        *(rows, rows.dtype.itemsize, tensors.get("scales", rows), *directed),
        *(queries, queries.dtype.itemsize, rows.shape[1], _METRICS.index(metric)),
        *(nominees, nominees.shape[1], found[0].shape[1], firsts[1] if len(tiles) > 1 else 0),
        *(places, places.shape[1], places.size, indices, scores),
        grid=-(-places.size // _WARPS),
        block=_WARPS * _WARP,
    )
    return ex.call(_on_worker.fetched, indices, scores, best)
