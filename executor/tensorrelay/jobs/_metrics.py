"""The metrics, each as a fast scan that may err and a float64 score that decides.

A scan is a matmul and at most one elementwise op with a term for each row. Its rounding depends on where
a row falls in a tile, and cancellation can swamp it, so it only nominates candidates. `ceiling` then proves
that no other row can beat them. Everywhere in here a higher score is better.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
MetricName = Literal["ip", "cosine", "l2"]


class Metric(ABC):
    op: ClassVar[Literal["add", "mul"] | None] = None
    """How a scan joins each row's term to its inner product with the query."""
    sign: ClassVar[int] = 1
    """Turns a score into what the user sees."""

    def terms(self, squared_lengths: Floats) -> Floats:
        return squared_lengths

    @abstractmethod
    def score(self, rows: Floats, queries: Floats) -> Floats:
        """Of each row with the query beside it, and of nothing else. It may overwrite `rows`."""

    @abstractmethod
    def ceiling(self, scanned: Floats, lengths: Floats, longest: float, error: float) -> Floats:
        """The best score open to a row that scanned at `scanned` or below, for queries of these lengths.

        `longest` is the longest row's length, and `error` the relative error of a sum of products.
        """


class InnerProduct(Metric):
    def score(self, rows: Floats, queries: Floats) -> Floats:
        return _sums(np.multiply(rows, queries, out=rows))

    def ceiling(self, scanned: Floats, lengths: Floats, longest: float, error: float) -> Floats:
        # Every row ties for a zero query, exactly, so the scan's lowest indices stand.
        return np.where(lengths > 0, scanned + error * lengths * longest, -np.inf)


class Cosine(Metric):
    op = "mul"

    def terms(self, squared_lengths: Floats) -> Floats:
        return _ratio(np.ones_like(squared_lengths), np.sqrt(squared_lengths))

    def score(self, rows: Floats, queries: Floats) -> Floats:
        lengths = np.sqrt(_sums(rows * rows)) * np.sqrt(_sums(queries * queries))
        return _ratio(_sums(np.multiply(rows, queries, out=rows)), lengths)

    def ceiling(self, scanned: Floats, lengths: Floats, longest: float, error: float) -> Floats:
        return np.where(lengths > 0, _ratio(scanned, lengths) + error, -np.inf)


class SquaredDistance(Metric):
    """Scans q·x − ‖x‖²/2, which is (‖q‖² − ‖q − x‖²)/2."""

    op = "add"
    sign = -1

    def terms(self, squared_lengths: Floats) -> Floats:
        return squared_lengths / -2

    def score(self, rows: Floats, queries: Floats) -> Floats:
        rows -= queries
        return -_sums(np.square(rows, out=rows))

    def ceiling(self, scanned: Floats, lengths: Floats, longest: float, error: float) -> Floats:
        return 2 * scanned - lengths**2 + error * (lengths + longest) ** 2


METRICS: dict[str, Metric] = {"ip": InnerProduct(), "cosine": Cosine(), "l2": SquaredDistance()}


def relative_error(dim: int, dtype: np.dtype[Any]) -> float:
    """Bounds a scan's error plus a score's, in any order of summation, relative to ‖q‖·‖x‖."""
    roundings = dim + 8  # The few extra are the query's, the scale's, the term's and the lengths'.
    return float(np.expm1(roundings * (float(np.finfo(dtype).eps) / 2 + 2 * np.finfo(np.float64).eps)))


def _sums(values: Floats) -> Floats:
    # Unlike BLAS, this adds every row in the same order, so equal rows tie wherever they are.
    sums: Floats = values.sum(axis=-1)
    return sums


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """0 where `bottom` is: a zero vector has no direction, and is as unlike one vector as another."""
    ratio: Floats = np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)
    return ratio
