"""What the driver works out about k-means' centres, in float64: the start, and how the clusters lie."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_APART = 30
"""Two clusters lie apart if their centres are this many radii of the tighter one from each other."""
_MOST = 0.8
_INFLATED_BY_FEW, _INFLATED_BY_MANY = 10, 10_000
"""By how much outliers multiply the variance of a group that has most of the rows, and of any other."""
_BLOCK_ELEMENTS = 1 << 21


class _Points:
    def __init__(self, points: NDArray[Any]) -> None:
        self._points = points.astype(np.float64, copy=False)
        self._lengths = np.square(self._points).sum(axis=1)

    def distances(self, chosen: NDArray[Any]) -> Floats:
        """Squared, from the chosen points to all: by products, and by differences where those cancel."""
        lengths, points = self._lengths[chosen, None], self._points
        found: Floats = lengths - 2 * points[chosen] @ points.T + self._lengths
        for row, point, close in zip(found, points[chosen], found <= 1e-7 * lengths, strict=True):
            row[close] = np.square(points[close] - point).sum(axis=1)
        return found

    def blocks(self, chosen: NDArray[Any]) -> Iterator[tuple[NDArray[Any], Floats]]:
        step = max(_BLOCK_ELEMENTS // len(self._points), 1)
        for first in range(0, len(chosen), step):
            yield chosen[first : first + step], self.distances(chosen[first : first + step])


def kmeans_plus_plus(
    sample: Floats, weights: Floats, clusters: int, random: np.random.Generator
) -> list[int]:
    """Rows of the sample, greedily: each is the best of a few that are drawn by squared distance."""
    points = _Points(sample)
    chosen, (nearest,) = [0], points.distances(np.array([0]))
    for _ in range(1, clusters):
        odds = np.cumsum(nearest * weights)
        drawn = np.searchsorted(odds, random.random(2 + int(2 * math.log(clusters))) * odds[-1])
        after = np.minimum(points.distances(drawn), nearest)
        best = (after * weights).sum(axis=1).argmin()
        chosen.append(drawn[best])
        nearest = after[best]
    return chosen


class Summary(NamedTuple):
    centres: NDArray[Any]
    sizes: NDArray[np.int64]
    spreads: Floats
    """Each cluster's mean squared distance to its centre."""
    inertia: float

    def gaps(self) -> Floats:
        """The squared distance from each centre to the nearest other."""
        gaps = np.empty(len(self.centres))
        for block, distances in _Points(self.centres).blocks(np.arange(len(gaps))):
            distances[np.arange(len(block)), block] = np.inf
            gaps[block] = distances.min(axis=1)
        return gaps

    def variance_without_outliers(self, variance: float) -> float:
        """The mean variance of the columns in the largest group of clusters, if the rest are outliers to it.

        Otherwise it is `variance`. Clusters of equal rows, as fill values make, are in no group.
        """
        group = max(self._groups(), key=lambda group: self.sizes[group].sum(), default=None)
        if group is None:
            return variance
        shares = self.sizes[group] / self.sizes[group].sum()
        offsets = self.centres[group].astype(np.float64) - self.centres[group[0]]
        between = np.square(offsets - shares @ offsets).sum(axis=1)
        own = float(shares @ (between + self.spreads[group])) / self.centres.shape[1]
        has_most = self.sizes[group].sum() >= _MOST * self.sizes[self.spreads > 0].sum()
        return own if variance > own * (_INFLATED_BY_FEW if has_most else _INFLATED_BY_MANY) else variance

    def _groups(self) -> Iterator[NDArray[Any]]:
        points, left, reach = _Points(self.centres), self.spreads > 0, _APART**2 * self.spreads
        while left.any():
            group = reached = np.flatnonzero(left)[:1]
            while len(reached):
                left[reached] = False
                near = np.zeros_like(left)
                for block, distances in points.blocks(reached):
                    near |= (distances <= np.minimum(reach[block, None], reach)).any(axis=0)
                reached = np.flatnonzero(near & left)
                group = np.r_[group, reached]
            yield group
