"""A scan in float16, which tensor cores multiply, and the bound on its error.

A tile is rounded as it is scanned, so the corpus takes no more memory. The metric is folded into the
operands, so that nothing but `topk` reads the scores: a cosine's rows are brought to one length, and a
distance's term is one more column. Operands are scaled to lengths of at most `_LENGTH`, so no value
overflows.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import tensorrelay as tr
from tensorrelay.jobs._metrics import Floats

_LENGTH = 2.0**14
_ALIGNMENT = 8
"""Tensor cores' kernels load sixteen bytes of a line at a time."""


def error(dim: int) -> float:
    """What such a scan adds to a float32 one's `relative_error`, in the terms of `Metric.ceiling`."""
    columns = dim + 1
    # Each operand is rounded to 11 bits, after up to eight steps in float32.
    rounding = 2 * (2.0**-11 + 8 * 2.0**-24)
    # Products are exact. A tensor core cuts each addend, the running sum included, to 24 bits below the
    # largest, and cuts the result again. Even a product at a time, that loses under 3 * 2**-23 of the
    # magnitudes' sum.
    summing = columns * 2.0**-21
    # A value under 2**-14 may count as zero, which moves an operand by sqrt(columns) * 2**-28 of `_LENGTH`.
    # There are two, the term's column lengthens each by under half, and a distance is twice its scan.
    underflow = 8 * math.sqrt(columns) * 2.0**-28
    return math.expm1(rounding + summing + underflow)


def _columns(dim: int, metric: str) -> int:
    return -(-(dim + (metric == "l2")) // _ALIGNMENT) * _ALIGNMENT


class Scaling(NamedTuple):
    """Of one batch of queries, whose lengths and the rows' must suit float32."""

    metric: str
    longest: float
    """The longest row's length, as the metric sees it."""
    of_queries: Floats

    @classmethod
    def of(cls, metric: str, lengths: Floats, longest: float) -> "Scaling":
        longest = 1.0 if metric == "cosine" else longest or 1.0
        # Under l2 a query q becomes (q, longest), and a row x becomes (x, its term / longest).
        reach = np.maximum(lengths, longest) if metric == "l2" else np.where(lengths > 0, lengths, 1)
        return cls(metric, longest, _LENGTH / reach)

    @property
    def gains(self) -> Floats:
        """By how much each query's scanned values are too large."""
        return self.of_queries * (_LENGTH / self.longest)


class HalfScan:
    """One worker's, with room for tiles of `height` rows."""

    def __init__(self, ex: tr.Executor, scaling: Scaling, queries: Any, direction: Any, height: int) -> None:
        self._scaling = scaling
        self._direction = None if direction is None else direction.astype("float32")
        (count, dim), worker = queries.shape, queries.worker
        self._lhs: Any = ex.zeros((count, _columns(dim, scaling.metric)), dtype="float16", on=worker)
        self._rhs: Any = ex.zeros((height, self._lhs.shape[1]), dtype="float16", on=worker)
        factors = ex.create_dn_tensor(scaling.of_queries.astype(np.float32), on=worker)
        self._lhs[:, :dim] = queries * factors[:, None]
        if scaling.metric == "l2":
            self._lhs[:, dim] = factors * scaling.longest

    def operands(self, tile: Mapping[str, Any]) -> tuple[Any, Any]:
        """The queries and the rows. `tile` has the same rows of each of the corpus's tensors."""
        metric, longest, _ = self._scaling
        height, dim = tile["rows"].shape
        rhs = self._rhs[:height]
        # No variable holds the wide values, so they stay in one kernel's registers.
        rhs[:, :dim] = self._values(tile) * (_LENGTH / longest)
        if metric == "l2":
            rhs[:, dim] = tile["float32"] * (_LENGTH / longest**2)
        return self._lhs, rhs

    def _values(self, tile: Mapping[str, Any]) -> Any:
        rows = tile["rows"]
        if "scales" in tile:
            rows = rows * tile["scales"][:, None]
        if self._direction is not None:
            rows = rows + tile["along float32"][:, None] * self._direction
        return rows * tile["float32"][:, None] if self._scaling.metric == "cosine" else rows
