"""Lloyd's iteration. The workers loop by themselves, and the driver steps in only for an empty cluster."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs._centres import Summary
from tensorrelay.jobs._cuda import lloyd as on_gpu
from tensorrelay.jobs._placing import smallest_device
from tensorrelay.jobs._resume import Run

BLOCK_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
"""The size of a worker's largest temporary, however many rows and clusters there are."""
_ROUNDING_ALLOWED = {"float32": 1e-3, "float64": 1e-7}
"""The error of a squared distance, as a share of that between two centres."""


class Rows:
    """The data and its labels, which a CPU worker goes through a block at a time, and a GPU in two kernels.

    Distances come from products, which need rows that are centred and scaled to 1.
    """

    saved_as = "centres"
    early_checks: tuple[int, ...] = (4, 32)
    """The iterations after which to ask `resolves` too, because rounding can keep a job from converging."""

    def __init__(self, ex: tr.Executor, x: Any, clusters: int, dtype: str | None = None) -> None:
        self.ex, self.x = ex, x
        self.dtype = np.dtype(dtype or x.dtype)
        """Of the centres and the distances."""
        self.labels = ex.zeros(len(x), dtype="int32", shard=0)
        self._clusters, self._on_gpus = clusters, smallest_device(ex) == "cuda"
        widest = max(1 if self._on_gpus else clusters, x.shape[1]) * self.dtype.itemsize
        self._step = max(BLOCK_BYTES[smallest_device(ex)] // widest, 1)

    def blocks(self, *tensors: Any) -> Iterator[list[Any]]:
        """Views that hold the next rows of every shard, so that no worker is idle."""
        for first in range(0, len(self.x.shards[0]), self._step):
            cut = slice(first, first + self._step)
            yield [self.ex.from_shards([part[cut] for part in each.shards]) for each in tensors]

    def can_start_from(self, centres: NDArray[Any]) -> bool:
        return bool(np.abs(centres).max() < 1e15)  # Their squares must fit.

    def resolves(self, found: Summary, origin: NDArray[np.float64]) -> bool:
        """Whether rounding was small beside these clusters. `origin` is what was subtracted from the rows."""
        error = float(np.finfo(self.dtype).eps) / _ROUNDING_ALLOWED[self.dtype.name]
        centres, radii = found.centres.astype(np.float64), np.sqrt(found.spreads)[:, None]
        return bool(
            # The largest row is not so far out that the others' squares underflow, or drown in its rounding.
            found.inertia / len(self.x) > 1e-16
            # Subtracting the origin did not round a cluster's own digits away.
            and (10 * error * abs(origin) <= abs(centres + origin) + radii).all()
            # Nor did the products cancel what tells two centres apart.
            and (error * np.square(centres).sum(axis=1) <= found.gaps()).all()
        )

    def variance(self) -> float:
        """The mean of the columns' variances."""
        return float(tr.square(self.x).mean())

    def summary(self, centres: Any) -> Summary:
        """Of the clusters that `assign` last made."""
        distances = self.distances(centres)
        totals, counts = map(self.ex.read, self._totals(distances[:, None]))
        inertia, sizes = float(distances.sum(dtype="float64")), counts.result().astype(np.int64)
        return Summary(np.asarray(centres), sizes, totals.result()[:, 0] / np.maximum(sizes, 1), inertia)

    def farthest(self, centres: Any, most: int) -> tuple[NDArray[np.int64], float]:
        """The rows that lie farthest from any centre, and their share of the inertia."""
        self.assign(centres)
        distances = self.distances(centres)
        largest, rows = self.ex.topk(distances, min(most, len(self.x)))
        inertia = float(distances.sum(dtype="float64"))
        return np.asarray(rows), float(largest.sum(dtype="float64")) / (inertia or 1)

    def assign(self, centres: Any) -> Any:
        halves = tr.square(centres).sum(axis=1, keepdims=True) / 2
        if self._on_gpus:
            return self._assign_on_gpus(centres, halves.shards)
        for x, labels in self.blocks(self.x, self.labels):
            labels[...] = tr.argmin(halves - centres @ x.T, axis=0)
        return self.labels

    def _assign_on_gpus(self, centres: Any, halves: Sequence[Any]) -> Any:
        for parts in zip(self.x.shards, centres.shards, halves, self.labels.shards, strict=True):
            on_gpu.assign(self.ex, *parts)
        return self.labels

    def distances(self, centres: Any) -> Any:
        """Squared, from each row to the centre of its label."""
        distances = tr.zeros_like(self.labels, dtype=self.dtype)
        for x, labels, out in self.blocks(self.x, self.labels, distances):
            out[...] = tr.square(x - centres[labels]).sum(axis=1)
        return distances

    def iterate(
        self, run: Run[Any], centres: Any, done: int, limit: int, goal: float, pause: int | None = None
    ) -> tuple[int, float]:
        """Moves the centres until their squared moves sum to `goal` or less, or until iteration `pause`.

        Gives `done` and that sum.
        """
        with self.ex.capture() as iteration:
            self.assign(centres)
            sums, sizes = self._totals(self.x)
            complete = tr.all(sizes > 0)
            means = self._means(sums, sizes).astype(centres.dtype)
            moved = tr.square((means - centres).astype("float64")).sum()
            centres[...] = tr.where(complete, means, centres)
            over = ~complete | (moved <= goal)
        state, last = {self.saved_as: centres, "goal": self.ex.create_dn_tensor(np.float64(goal))}, math.inf
        while done < (pause or limit) and last > goal:
            run.reached(done, limit, state)
            done += run.advance(iteration, (pause or limit) - done, until=over)
            shift, whole = self.ex.read(moved), self.ex.read(complete)
            if whole.result():
                last = float(shift.result())
            else:
                before, after = np.asarray(centres), self._refilled(centres, np.asarray(sizes) == 0)
                last = float(np.square(after - before, dtype=np.float64).sum())
                self.ex.memcpy(centres, after)
        return done, last

    def _means(self, sums: Any, sizes: Any) -> Any:
        return sums / tr.maximum(sizes, 1)[:, None]

    def _totals(self, x: Any) -> tuple[Any, Any]:
        """Each cluster's sum of the rows of `x`, in float64, and its size."""
        if not self._on_gpus:
            return self._sums(x), tr.bincount(self.labels, minlength=self._clusters)
        dim = x.shape[1]
        runs = on_gpu.runs(len(x.shards[0]), self._clusters, dim)
        partial = self.ex.zeros((len(x.shards) * runs, self._clusters, dim + 1), shard=0)
        for parts in zip(x.shards, self.labels.shards, partial.shards, strict=True):
            on_gpu.totals(self.ex, *parts)
        totals = partial.sum(axis=0)
        return totals[:, :dim], totals[:, dim]

    def _sums(self, data: Any, origins: Any = None) -> Any:
        """Of each cluster's rows, less that cluster's origin, a block at a time."""
        shape = self._clusters, data.shape[1]
        # Each worker has sums of its own, so that an iteration takes one all-reduce and not one a block.
        partial = self.ex.zeros((len(self.ex.workers), *shape), shard=0)
        for x, labels in self.blocks(data, self.labels):
            values = x if origins is None else x - origins[labels]
            for own, at, rows in zip(partial.shards, labels.shards, values.shards, strict=True):
                if self.ex.workers[own.worker].device == "cpu":
                    tr.scatter_add(own[0], at, rows)
                else:  # A GPU scatters in no fixed order, and a job must give the same bits every time.
                    runs = on_gpu.runs(len(rows), *shape)
                    totals = self.ex.zeros((runs, shape[0], shape[1] + 1), on=own.worker)
                    on_gpu.totals(self.ex, rows, at, totals)
                    own += totals[..., :-1].sum(axis=0)
        return partial.sum(axis=0)

    def _refilled(self, centres: Any, empty: NDArray[np.bool_]) -> NDArray[Any]:
        """The means, once each empty cluster has taken one of the rows farthest from their centres."""
        distances, farthest = self.ex.topk(self.distances(centres), int(empty.sum()))
        if float(distances[0]) > 0:  # Otherwise there are fewer distinct rows than clusters.
            # The sums are taken again: subtracting an outlier from one would not bring back what it drowned.
            rows, numbers, first = np.asarray(farthest), np.flatnonzero(empty).astype(np.int32), 0
            for labels in self.labels.shards:
                if (own := (first <= rows) & (rows < first + len(labels))).any():
                    labels[rows[own] - first] = numbers[own]
                first += len(labels)
        sums, sizes = self._totals(self.x)
        means, sizes = np.asarray(self._means(sums, sizes)), np.asarray(sizes)
        means[sizes == 0] = means[sizes.argmax()]
        return means.astype(self.dtype)


class ExactRows(Rows):
    """The same by differences in float64, which is slower, and right however far apart the rows lie."""

    saved_as = "exact_centres"
    early_checks = ()

    def __init__(self, ex: tr.Executor, x: Any, clusters: int) -> None:
        super().__init__(ex, x, clusters, "float64")

    def can_start_from(self, centres: NDArray[Any]) -> bool:
        return bool(np.isfinite(centres).all())

    def resolves(self, found: Summary, origin: NDArray[np.float64]) -> bool:
        return True

    def variance(self) -> float:
        mean = self.x.mean(axis=0, dtype="float64")
        return float(tr.square(self.x - mean).mean())

    def assign(self, centres: Any) -> Any:
        if self._on_gpus:
            return self._assign_on_gpus(centres, [None] * len(self.x.shards))
        for x, labels in self.blocks(self.x, self.labels):
            labels[...] = tr.argmin(tr.square(x[:, None] - centres).sum(axis=2), axis=1)
        return self.labels

    def _means(self, sums: Any, sizes: Any) -> Any:
        # A second pass takes out the rounding of the first, so that the mean of equal values is that value.
        means = super()._means(sums, sizes)
        return means + super()._means(self._sums(self.x, means), sizes)
