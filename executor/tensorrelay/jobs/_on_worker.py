"""The parts of a search that run on a worker, through `ex.call`. Tensors arrive as NumPy or CuPy arrays."""

import importlib
import socket
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs._int8 import Rounding
from tensorrelay.jobs._metrics import METRICS, Floats
from tensorrelay.jobs._vectors import squared_lengths

# Small enough for the float64 rows to stay in a core's cache while they are scored.
_RESCORE_ELEMENTS = 1 << 16
_GATHER_ELEMENTS = 1 << 21


class Lengths(NamedTuple):
    """The range of the lengths of some vectors, zero vectors aside."""

    shortest: float = np.inf
    longest: float = 0.0

    @classmethod
    def of(cls, lengths: Floats) -> "Lengths":
        return cls(float(lengths.min(initial=np.inf, where=lengths > 0)), float(lengths.max(initial=0)))

    def joined(self, other: "Lengths") -> "Lengths":
        return Lengths(min(self.shortest, other.shortest), max(self.longest, other.longest))

    @property
    def suit_float32(self) -> bool:
        """Whether a float32 scan is safe from overflow and underflow."""
        return self.shortest > 1e-12 and self.longest < 1e12


class Candidates(NamedTuple):
    indices: NDArray[np.int64]
    """(queries, width): rows of the shard."""
    scores: Floats
    cutoff: Floats
    """(queries,): no row that was left out scanned higher."""


def store(
    source: Iterator[NDArray[Any]] | NDArray[Any],
    tensors: Mapping[str, Any],
    *,
    at: int,
    first_row: int,
    label: str,
    metric: str,
    rounding: Rounding | None,
    node: str,
) -> tuple[int, Lengths] | tr.UsageError:
    """Puts a piece into its shards, and counts its rows. Bad input is returned, because no op is at fault."""
    try:
        piece = source if isinstance(source, np.ndarray) else next(source, None)
        if piece is None:
            raise tr.UsageError(f"{label}: an earlier piece could not be read")
        squares = squared_lengths(piece, label, first_row)
        if rounding is not None:
            piece, scales, along, squares = rounding.round(piece, label, first_row)
            _write(tensors["scales"], at, scales)
            if along is not None:
                _write(tensors["along float64"], at, along)
                with np.errstate(over="ignore"):  # Like the terms below.
                    _write(tensors["along float32"], at, along.astype(np.float32))
    except tr.UsageError as refusal:
        if isinstance(cause := refusal.__cause__, OSError) and cause.filename:
            remedy = f"Every node must see {cause.filename}: put it on a volume that they share"
            return tr.UsageError(f"{refusal}, on node {node} ({socket.gethostname()}). {remedy}")
        return refusal
    _write(tensors["rows"], at, piece)
    for dtype in tensors.keys() & {"float32", "float64"}:
        with np.errstate(over="ignore"):  # A float32 term that overflows is never used: see Lengths.
            _write(tensors[dtype], at, METRICS[metric].terms(squares).astype(dtype))
    return len(piece), Lengths.of(np.sqrt(squares))


def shortlist(
    tensors: Mapping[str, Any],
    tiles: Sequence[tuple[int, Any, Any]],
    queries: Any,
    width: int,
    metric: str,
    direction: Floats | None,
) -> Candidates:
    """Keeps the best `width` of what the tiles nominated, and scores them in float64.

    A tile is its first row, its best scanned values, and their indices within it. Beside CPU workers, a GPU
    worker too scores in NumPy, because equal rows must tie on any worker.
    """
    rows, scales = tensors["rows"], tensors.get("scales")
    scanned = np.concatenate([_read(values) for _, values, _ in tiles], axis=1)
    indices = np.concatenate([_read(found) + first for first, _, found in tiles], axis=1)
    if len(tiles) > 1:
        best = np.argsort(-scanned, axis=1, kind="stable")[:, :width]
        scanned, indices = np.take_along_axis(scanned, best, 1), np.take_along_axis(indices, best, 1)

    score, dim = METRICS[metric].score, rows.shape[1]
    # A gather on a GPU waits for the device, so there it takes as much as it can.
    pairs = max(1, (_RESCORE_ELEMENTS if isinstance(rows, np.ndarray) else _GATHER_ELEMENTS) // dim)
    height, scores = max(1, pairs // indices.shape[1]), np.empty(indices.shape)
    for top in range(0, len(indices), height):
        beside = queries[top : top + height, None].astype(np.float64)
        for left in range(0, indices.shape[1], pairs):
            block = np.s_[top : top + height, left : left + pairs]
            found = _gather(rows, indices[block]).astype(np.float64)
            if scales is not None:
                found *= _gather(scales, indices[block])[..., None]
            if direction is not None:
                found += _gather(tensors["along float64"], indices[block])[..., None] * direction
            scores[block] = score(found, beside)
    return Candidates(indices, scores, scanned[:, -1].astype(np.float64))


def fetched(indices: Any, scores: Any, scanned: Any) -> Candidates:
    """Of a shortlist that the device has made."""
    return Candidates(_read(indices), _read(scores), _read(scanned)[:, -1].astype(np.float64))


def _read(array: Any) -> NDArray[Any]:
    host: NDArray[Any] = array if isinstance(array, np.ndarray) else array.get()
    return host


def _write(array: Any, at: int, values: NDArray[Any]) -> None:
    if isinstance(array, np.ndarray):
        array[at : at + len(values)] = values
    else:
        array[at : at + len(values)].set(values)


def _gather(array: Any, indices: NDArray[np.int64]) -> NDArray[Any]:
    if not isinstance(array, np.ndarray):
        indices = importlib.import_module("cupy").asarray(indices)
    return _read(array[indices])
