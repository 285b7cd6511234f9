"""The iterative jobs in one NumPy process, and in Dask Array."""

import importlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

Array = NDArray[Any]
Form = Callable[[], Callable[[], Array]]
"""A way to write a job. It does the work, and gives a function that fetches the answer."""
Forms = dict[str, Form]

_CACHED_BYTES = 1 << 18
_CHUNK_BYTES = 32 << 20


def _totals(x: Array, centres: Array) -> Array:
    """For each centre, the sum of its rows and then their number. A block at a time stays in the cache."""
    (clusters, columns), halves = centres.shape, np.square(centres).sum(axis=1) / 2
    totals, step = np.zeros((clusters, columns + 1)), _CACHED_BYTES // centres[0].nbytes
    for first in range(0, len(x), step):
        block = x[first : first + step]
        scores = block @ centres.T
        labels = np.subtract(halves, scores, out=scores).argmin(axis=1)
        scores.fill(0)
        scores[np.arange(len(block)), labels] = 1
        totals[:, :-1] += scores.T @ block
        totals[:, -1] += np.bincount(labels, minlength=clusters)
    return totals


def _lloyd(totals: Callable[[Array], Array], centres: Array, iterations: int) -> Array:
    for _ in range(iterations):
        found = totals(centres)
        centres = (found[:, :-1] / found[:, -1:]).astype(centres.dtype)
    return centres


def numpy_kmeans(x: Array, centres: Array, iterations: int) -> Array:
    with threadpool_limits(1):  # More threads only slow products this small.
        return _lloyd(lambda now: _totals(x, now), centres, iterations)


def numpy_heat(grid: Array, steps: int, rate: float) -> Array:
    """In place on two grids, and in bands of rows whose temporaries stay in the cache."""
    u, v, step = grid.copy(), grid.copy(), max(_CACHED_BYTES // grid[0].nbytes, 1)
    for _ in range(steps):
        for first in range(0, len(u) - 2, step):
            band = u[first : first + step + 2]
            change = band[:-2, 1:-1] + band[2:, 1:-1]
            change += band[1:-1, :-2]
            change += band[1:-1, 2:]
            change -= 4 * band[1:-1, 1:-1]
            change *= rate
            np.add(band[1:-1, 1:-1], change, out=v[first + 1 : first + len(band) - 1, 1:-1])
        u, v = v, u
    return u


def _stencil(block: Array, rate: float) -> Array:
    out, middle = block.copy(), block[1:-1, 1:-1]
    around = block[:-2, 1:-1] + block[2:, 1:-1] + block[1:-1, :-2] + block[1:-1, 2:]
    out[1:-1, 1:-1] += rate * (around - 4 * middle)
    return out


@contextmanager
def dask_cluster(workers: int, **options: Any) -> Iterator[Any]:
    distributed, environment = importlib.import_module("distributed"), dict(os.environ)
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            importlib.import_module("dask").config.set({"temporary-directory": folder}),
            distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                # The scheduler serves HTTP even with no dashboard.
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.ERROR,
                **options,
            ) as cluster,
            distributed.Client(cluster) as client,
        ):
            yield client
    finally:
        # Dask leaves its workers' limits on threads in this process, from which ours would inherit them.
        os.environ.clear()
        os.environ.update(environment)


def _persisted(array: Array) -> Any:
    """In chunks of rows, of which each worker has as many."""
    da, client = importlib.import_module("dask.array"), importlib.import_module("distributed").get_client()
    workers = len(client.nthreads())
    parts = np.array_split(array, workers * -(-array.nbytes // (workers * _CHUNK_BYTES)))
    futures = client.scatter(parts, hash=False)
    chunks = [da.from_delayed(f, part.shape, part.dtype) for f, part in zip(futures, parts, strict=True)]
    return _computed(da.concatenate(chunks))


def _computed(array: Any) -> Any:
    importlib.import_module("distributed").wait(array := array.persist())
    return array


def dask_kmeans(data: Array, start: Array, iterations: int) -> Forms:
    x, (clusters, columns) = _persisted(data), start.shape
    da = importlib.import_module("dask.array")

    def by_expressions(centres: Array) -> Array:
        labels = (np.square(centres).sum(axis=1) / 2 - x @ centres.T).argmin(axis=1)
        members = (labels[:, None] == np.arange(clusters)).astype(x.dtype)
        return np.column_stack(da.compute(members.T @ x, da.bincount(labels, minlength=clusters)))

    def by_blocks(centres: Array) -> Array:
        each = x.map_blocks(_totals, centres, chunks=(clusters, columns + 1), meta=np.empty((0, 0)))
        return np.asarray(each.compute().reshape(-1, clusters, columns + 1).sum(axis=0))

    return {
        "Dask Array": lambda: _lloyd(by_expressions, start, iterations).copy,
        "Dask, NumPy by blocks": lambda: _lloyd(by_blocks, start, iterations).copy,
    }


def dask_heat(grid: Array, steps: int, rate: float) -> Forms:
    start = _persisted(grid)
    overlap = {"boundary": "none", "meta": np.empty((0, 0), grid.dtype), "rate": rate}

    def by_steps() -> Any:
        u = start
        for _ in range(steps):
            u = u.map_overlap(_stencil, depth={0: 1}, **overlap)
        return _computed(u).compute

    def by_deep_halo() -> Any:
        return _computed(start.map_overlap(numpy_heat, depth={0: steps}, steps=steps, **overlap)).compute

    return {"Dask Array": by_steps, "Dask, NumPy by blocks": by_deep_halo}
