"""The jobs at a given size: their input, their peers' forms, and how an answer is checked."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

import tensorrelay as tr
from tensorrelay.bench import _jobs_peers as peers
from tensorrelay.bench._jobs_peers import Array, Form, Forms
from tensorrelay.bench._measure import check, seconds
from tensorrelay.bench._search import TOP, best_rows
from tensorrelay.jobs import SearchIndex, _kmeans, _seeded
from tensorrelay.jobs._heat import Heat
from tensorrelay.jobs._inputs import scipy
from tensorrelay.jobs._lloyd import Rows
from tensorrelay.jobs._resume import Run
from tensorrelay.jobs._solve import Solve

_COLUMNS, _CLUSTERS, _RATE = 32, 32, 0.2
_BYTES_A_MATRIX_ROW = 64
_DIM, _QUERIES = 384, 256


class Work(Protocol):
    """A job at one size."""

    label: str
    size: int
    steps: int
    peer: str

    def alone(self) -> Array:
        """The answer, from one process."""

    def dask(self) -> Forms: ...

    def ours(self, ex: tr.Executor) -> Form:
        """Puts the input on the workers."""

    def agree(self, found: Array, expected: Array) -> bool: ...


class KMeansWork:
    steps, peer = 3, "NumPy"

    def __init__(self, nbytes: int) -> None:
        self.size = nbytes // (4 * _COLUMNS)
        self.data = _seeded.blobs(self.size, _COLUMNS, _CLUSTERS, 0)
        self.start = self.data[:_CLUSTERS].copy()
        self.label = f"k-means, {self.size:,} x {_COLUMNS} float32, {_CLUSTERS} clusters"

    def alone(self) -> Array:
        return peers.numpy_kmeans(self.data, self.start, self.steps)

    def dask(self) -> Forms:
        return peers.dask_kmeans(self.data, self.start, self.steps)

    def ours(self, ex: tr.Executor) -> Form:
        rows = Rows(ex, ex.shard(self.data), _CLUSTERS)
        job = _kmeans.KMeans(self.data, _CLUSTERS, self.start, 0, 0, self.steps)

        def iterate() -> Callable[[], Array]:
            centres = ex.replicate(self.start)
            rows.iterate(Run(ex, job), centres, 0, self.steps, -1)
            return partial(np.asarray, centres)

        return iterate

    def agree(self, found: Array, expected: Array) -> bool:
        # A row that is all but tied may go to either centre.
        return np.allclose(found, expected, rtol=0, atol=0.01)


class HeatWork:
    steps, peer = 6, "NumPy"

    def __init__(self, nbytes: int) -> None:
        self.grid = _seeded.plate(side := math.isqrt(nbytes // 8), 0)
        self.size, self.label = self.grid.size, f"heat, {side:,} x {side:,} float64"

    def alone(self) -> Array:
        return peers.numpy_heat(self.grid, self.steps, _RATE)

    def dask(self) -> Forms:
        return peers.dask_heat(self.grid, self.steps, _RATE)

    def ours(self, ex: tr.Executor) -> Form:
        job = Heat(self.grid, self.steps, _RATE)
        start = job.grid.shard(ex)
        return lambda: partial(np.asarray, job.diffuse(Run(ex, job), start.copy()))

    def agree(self, found: Array, expected: Array) -> bool:
        return np.array_equal(found, expected)


class SolveWork:
    steps, peer = 40, "SciPy cg"

    def __init__(self, nbytes: int) -> None:
        self.matrix = _seeded.conduction(math.isqrt(nbytes // _BYTES_A_MATRIX_ROW), 0)
        self.size, self.b = self.matrix.nnz, np.ones(self.matrix.shape[0])
        self.label = f"solve, {len(self.b):,} rows, {self.size:,} entries"

    def alone(self) -> Array:
        return np.asarray(scipy("sparse.linalg").cg(self.matrix, self.b, rtol=0, maxiter=self.steps)[0])

    def dask(self) -> Forms:
        return {}

    def ours(self, ex: tr.Executor) -> Form:
        job, a, b = Solve(self.matrix, self.b, 0, self.steps), ex.shard(self.matrix), ex.shard(self.b)
        return lambda: partial(np.asarray, job.iterate(Run(ex, job), a, b).x)

    def agree(self, found: Array, expected: Array) -> bool:
        return np.allclose(found, expected, rtol=1e-8)


class SearchWork:
    steps, peer = 1, "NumPy"

    def __init__(self, nbytes: int) -> None:
        random, self.size = np.random.default_rng(0), nbytes // (4 * _DIM)
        self.corpus = random.standard_normal((self.size, _DIM), np.float32)
        self.queries = random.standard_normal((_QUERIES, _DIM), np.float32)
        self.label = f"search, {self.size:,} x {_DIM} float32, {_QUERIES} queries"

    def alone(self) -> Array:
        return best_rows(self.corpus, self.queries)

    def dask(self) -> Forms:
        return {}

    def ours(self, ex: tr.Executor) -> Form:
        index = SearchIndex(ex, self.corpus)
        return lambda: index.search(self.queries, top=TOP).indices.copy

    def agree(self, found: Array, expected: Array) -> bool:
        # A peer that scores in float32 may exchange two rows that all but tie.
        scores = [np.einsum("qd,qkd->qk", self.queries, self.corpus[rows]) for rows in (found, expected)]
        return np.allclose(scores[0], scores[1], rtol=1e-5, atol=0)


def sampler(name: str, work: Work, form: Form, answer: Array) -> Callable[[], float]:
    """Each sample is seconds a step, and has its answer checked."""

    def sample() -> float:
        fetches = []
        taken = seconds(lambda: fetches.append(form()))
        check(work.agree(fetches[0](), answer), f"{name}'s {work.label}")
        return taken / work.steps

    return sample
