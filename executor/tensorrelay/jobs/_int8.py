"""How a corpus is rounded to a byte a value, with no bits spent on an offset that its rows share."""

import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs._metrics import METRICS, Floats, relative_error
from tensorrelay.jobs._vectors import Vectors, squared_lengths

_WORTH_A_DIRECTION = 0.85
"""A direction costs a scan one more pass, so it must shrink the rounding steps to this share."""
_SMALLEST = 1e-40
"""Below this, a row's float32 scale has too few digits."""
_LARGEST = 4e40
_SAMPLE, _PROBES, _NEIGHBOURS = 4096, 256, 10
_LOST_ALLOWED = 0.05
"""The share of rows that may lose most of their neighbours, as near copies of one row do in any corpus."""


class Rounded(NamedTuple):
    """A row stands for `scale * steps`, plus `along * direction` if there is a direction."""

    steps: NDArray[np.int8]
    scales: NDArray[np.float32]
    along: Floats | None
    squared_lengths: Floats


class Rounding(NamedTuple):
    centre: Floats | None = None
    """Subtracted from rows and queries alike, which leaves distances as they were."""
    direction: Floats | None = None
    """The unit vector towards the centre. Each row's part along it is kept unrounded.

    Subtracting the centre itself would swamp the rows that are much shorter than it.
    """

    @classmethod
    def of(cls, corpus: Vectors, metric: str) -> "Rounding":
        """From a sample of all the rows, whatever the sharding. Refuses rows that it would blur."""
        sample = corpus.sample(min(_SAMPLE, max(corpus.piece_rows, _PROBES)))
        # Zero rows say nothing of an offset, and the load refuses the others by their numbers.
        peaks = _peaks(sample).astype(np.float64)
        sample = sample[(peaks >= _SMALLEST) & (peaks < _LARGEST)]
        if not len(sample):
            return cls()
        rounding = cls._around(sample, metric)
        lost = rounding._lost_share(sample.astype(np.float64), metric, corpus.label)
        problem = (
            f"{corpus.label}: int8 loses most of the neighbours of {lost:.1%} of sampled rows, which differ "
            "by less than its rounding, as in groups with different offsets. Search without int8, or each "
            "group by itself"
        )
        if lost > _LOST_ALLOWED:
            raise tr.UsageError(problem)
        if lost:
            logging.getLogger("tensorrelay.jobs").warning("%s", problem)
        return rounding

    @classmethod
    def _around(cls, sample: NDArray[Any], metric: str) -> "Rounding":
        centre = np.median(sample, axis=0).astype(np.float64)
        if metric == "l2":
            return cls(centre=centre)
        if length := np.linalg.norm(centre):
            direction = centre / length
            rest = sample - np.outer(sample @ direction, direction)
            if np.median(_peaks(rest) / _peaks(sample)) < _WORTH_A_DIRECTION:
                return cls(direction=direction)
        return cls()

    def _lost_share(self, sample: Floats, metric: str, label: str) -> float:
        """Of some rows of the sample as queries, the share for which rounding swaps most of the hits."""
        steps, scales, along, _ = self.round(sample, label, 0)
        kept: Floats = steps.astype(np.float64) * scales[:, None]
        if along is not None and self.direction is not None:
            kept += np.outer(along, self.direction)
        exact = sample if self.centre is None else sample - self.centre
        queries, top = exact[:: -(-len(exact) // _PROBES)], min(_NEIGHBOURS, len(exact))
        true, rounded = (_scanned(queries, rows, metric) for rows in (exact, kept))
        found = np.take_along_axis(true, np.argpartition(rounded, -top)[:, -top:], axis=1)
        last = np.partition(true, -top)[:, -top, None]
        # A row that ties with the last true hit is as good as that one.
        good = found >= last - abs(last) * relative_error(exact.shape[1], exact.dtype)
        return float((good.mean(axis=1) < 0.5).mean())

    def round(self, piece: NDArray[Any], label: str, first_row: int) -> Rounded:
        peaks = _peaks(piece)
        if (faint := (peaks > 0) & (peaks < _SMALLEST)).any():
            raise tr.UsageError(
                f"{label}: row {first_row + faint.argmax()} is too small for int8's float32 scales; "
                "search without int8"
            )
        if self.direction is None:
            steps, scales = _quantise(piece if self.centre is None else piece - self.centre, label)
            squares = squared_lengths(steps, label, first_row) * np.square(scales, dtype=np.float64)
            return Rounded(steps, scales, None, squares)
        # Unlike BLAS, these sums add every row in the same order, so equal rows stay equal.
        along = (piece * self.direction).sum(axis=1)
        steps, scales = _quantise(piece - np.outer(along, self.direction), label)
        kept = steps.astype(np.float64) * scales[:, None]
        # Queries share the offset, and would magnify the rounding error that lies along it.
        along -= (kept * self.direction).sum(axis=1)
        kept += np.outer(along, self.direction)
        return Rounded(steps, scales, along, squared_lengths(kept, label, first_row))


def _scanned(queries: Floats, rows: Floats, metric: str) -> Floats:
    scores: Floats = queries @ rows.T
    if op := METRICS[metric].op:
        terms = METRICS[metric].terms(np.square(rows).sum(axis=1))
        return scores + terms if op == "add" else scores * terms
    return scores


def _peaks(rows: NDArray[Any]) -> NDArray[Any]:
    peaks: NDArray[Any] = np.abs(rows).max(axis=1)
    return peaks


def _quantise(piece: NDArray[Any], label: str) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    with np.errstate(over="ignore"):
        scale = (_peaks(piece) / 127).astype(np.float32)
    if np.isinf(scale).any():
        raise tr.UsageError(f"{label}: holds values too large for int8's float32 scales; search without int8")
    steps = piece / np.where(scale > 0, scale, 1)[:, None]
    return np.rint(steps, out=steps).clip(-127, 127, out=steps).astype(np.int8), scale
