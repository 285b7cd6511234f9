"""k-means: its inputs, its start, when it stops, and which arithmetic its data needs."""

import math
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs._centres import kmeans_plus_plus
from tensorrelay.jobs._inputs import Input, Source, count, real, unit_scale
from tensorrelay.jobs._lloyd import ExactRows, Rows
from tensorrelay.jobs._placing import Placing, Workers
from tensorrelay.jobs._resume import Folder, Progress, Run
from tensorrelay.jobs._table import Columns, Options

_SAMPLE, _SAMPLE_PER_CLUSTER = 1 << 15, 16
_FAR_ROWS, _FAR_SHARE, _SEEDINGS = 1024, 0.25, 4
"""The start is drawn again if that many rows hold that share of its inertia, up to that many draws."""
_LARGEST = 1e250


class Clustering(NamedTuple):
    centres: NDArray[Any]
    labels: NDArray[np.int32]
    inertia: float
    """The sum of each row's squared distance to its centre."""
    iterations: int
    converged: bool


def kmeans(
    data: Source,
    clusters: int,
    *,
    columns: Columns | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    init: Source | None = None,
    seed: int = 0,
    tol: float = 1e-4,
    max_iterations: int = 300,
    checkpoint: Folder | None = None,
    workers: Workers = None,
    device: str = "auto",
    address: str | None = None,
    progress: Progress | None = None,
    **placing: Unpack[Placing],
) -> Clustering:
    """Clusters the rows of `data`: `tensorrelay run kmeans`.

    It starts from the centres `init`, or else from k-means++ with `seed`. It stops when the centres' squared
    moves sum to at most `tol` times the mean variance of the columns, outliers aside.
    `columns`, `header` and `decimal` say how to read a table.
    """
    job = KMeans(data, clusters, init, seed, tol, max_iterations, Options(columns, header, decimal))
    with tr.Executor(workers, device=device, address=address, **placing) as ex:
        return Run(ex, job, checkpoint, progress).finish()


class KMeans:
    name = "kmeans"

    def __init__(
        self,
        data: Source,
        clusters: int,
        init: Source | None,
        seed: int,
        tol: float,
        max_iterations: int,
        table: Options | None = None,
    ) -> None:
        self.clusters, self.limit = count("clusters", clusters, 1), count("max_iterations", max_iterations, 1)
        self.seed, self.tol = count("seed", seed, 0), real("tol", tol)
        self.data = Input(data, "data", table)
        self.init = None if init is None else Input(init, "init")
        label, shape = self.data.label, self.data.shape
        if len(shape) != 2 or shape[1] == 0:
            raise tr.UsageError(f"{label}: has shape {shape}; the data must be (rows, columns)")
        if shape[0] < clusters:
            raise tr.UsageError(f"{label}: has {shape[0]:,} rows, too few for {clusters:,} clusters")
        if self.init is not None and self.init.shape != (wanted := (self.clusters, shape[1])):
            raise tr.UsageError(f"{self.init.label}: has shape {self.init.shape}; the centres are {wanted}")

    def identity(self) -> object:
        return self.data.digest(), self.clusters, self.init.digest() if self.init else self.seed, self.tol

    def program(self, run: Run[Any]) -> Clustering:
        done, saved = run.resume(self.limit)
        answer = None if ExactRows.saved_as in saved else self._by_products(run, done, saved)
        if answer is None:
            answer = self._by_differences(run, *((done, saved) if ExactRows.saved_as in saved else (0, {})))
        if answer is None:
            raise tr.UsageError(
                f"{self.init and self.init.label}: is too large beside the data to start from"
            )
        run.reached(answer.iterations, answer.iterations)
        return answer

    def _by_products(self, run: Run[Any], done: int, saved: dict[str, Any]) -> Clustering | None:
        """The fast way, or None if its clusters turn out finer than its arithmetic can tell apart."""
        x = self.data.shard(run.ex)
        # Products lose their digits far from the origin.
        mean = np.asarray(x.mean(axis=0))
        x -= mean
        scale = unit_scale(x)
        x *= scale
        return self._cluster(run, Rows(run.ex, x, self.clusters), mean, scale, done, saved)

    def _by_differences(self, run: Run[Any], done: int, saved: dict[str, Any]) -> Clustering | None:
        x, scale = self.data.shard(run.ex), 1.0
        if x.dtype == np.float64:  # Squares of float32 always fit float64.
            if float(abs(x).max()) > _LARGEST:
                raise tr.UsageError(
                    f"{self.data.label}: holds values over {_LARGEST:g} beside far smaller differences, and "
                    "float64 cannot hold the squares of both. Replace the largest"
                )
            # The largest goes as high as its squares allow, to leave the most room below.
            scale = min(unit_scale(x), 2.0**540) * 2.0**480
            x *= scale
        return self._cluster(
            run, ExactRows(run.ex, x, self.clusters), np.zeros(1, x.dtype), scale, done, saved
        )

    def _cluster(
        self, run: Run[Any], rows: Rows, origin: NDArray[Any], scale: float, done: int, saved: dict[str, Any]
    ) -> Clustering | None:
        """Of `rows`, which hold `(data - origin) * scale`."""
        variance = rows.variance()
        if saved:
            start = np.asarray(saved[rows.saved_as])
        elif self.init is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                start = ((np.asarray(self.init.shard(run.ex)) - origin) * scale).astype(rows.dtype)
        elif math.isfinite(variance):
            start = self._seeded_start(rows)
        if not (math.isfinite(variance) and rows.can_start_from(start)):
            return None

        centres = run.ex.replicate(start)
        goal = float(saved["goal"]) if "goal" in saved else self.tol * variance
        while True:
            pause = min([self.limit, *(check for check in rows.early_checks if check > done)])
            done, moved = rows.iterate(run, centres, done, self.limit, goal, pause)
            labels, found = run.ex.read(rows.assign(centres)).result(), rows.summary(centres)
            if not rows.resolves(found, origin * np.float64(scale)):
                return None
            # Outliers inflate the variance, and with it the moves that would pass for convergence.
            if moved <= goal:
                goal = min(goal, self.tol * found.variance_without_outliers(variance))
            if moved <= goal or done >= self.limit:
                means = (found.centres / scale + origin).astype(self.data.dtype)
                return Clustering(means, labels, found.inertia / scale / scale, done, moved <= goal)

    def _seeded_start(self, rows: Rows) -> NDArray[Any]:
        """k-means++ on a sample, to which far rows are added if it has missed some that matter."""
        random, x = np.random.default_rng(self.seed), rows.x
        size = min(len(x), max(_SAMPLE, _SAMPLE_PER_CLUSTER * self.clusters))
        picks, weights = random.choice(len(x), size, replace=False), np.ones(size)
        for tries_left in reversed(range(_SEEDINGS)):
            sample = np.asarray(x[picks]).astype(np.float64)
            start = sample[kmeans_plus_plus(sample, weights, self.clusters, random)].astype(rows.dtype)
            if size == len(x) or not tries_left:
                break
            farthest, share = rows.farthest(rows.ex.replicate(start), _FAR_ROWS)
            missed = np.setdiff1d(farthest, picks)
            if share < _FAR_SHARE or not len(missed):
                break
            # A sampled row stands for many, and each of these for itself alone.
            picks, weights = np.r_[picks, missed], np.r_[weights, np.full(len(missed), size / len(x))]
        return start
