"""Loading a Zarr array and a folder of Parquet files into the workers, against Dask."""

import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil

import tensorrelay as tr
from tensorrelay.bench._measure import Report, Row, check, faster, interleaved, peak, placement, seconds

PEERS = ("dask", "zarr", "pyarrow")
_WIDTH = 256
_PART_ROWS = 60_000
"""Of a Parquet file, which then holds 61 MB."""
_CHUNK_ROWS = 7_500
_MOST_GROWTH = 50


def run(*, megabytes: int, workers: int, folder: str | None, repeats: int) -> Report:
    count, rows = max(megabytes * 10**6 // (4 * _WIDTH), 1), list[Row]()
    formats = {"Zarr": (_write_zarr, _dask_zarr), "Parquet": (_write_parquet, _dask_parquet)}
    with tr.Executor(workers, device="cpu") as ex:
        for name, (write, peer) in formats.items():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                # A worker writes the files, so that the driver has no freed memory to grow into.
                path = os.path.join(scratch, "data")
                total = ex.call(write, path, count).result()
                ours = partial(_ours, ex, path, total)
                resident = partial(_resident, psutil.Process())
                # The libraries' import is no part of the growth, and loading a tiny file pays for it.
                tiny = os.path.join(scratch, "tiny")
                _ours(ex, tiny, ex.call(write, tiny, 1).result())
                before = resident()
                with peak(resident) as most:
                    ours()
                times = interleaved({"ours": ours, "Dask": partial(_theirs, peer, path, total)}, repeats)
            rows.append(faster(f"Loading {name}", "ms", times["ours"], "Dask", times["Dask"], 1))
            rows.append(
                Row(
                    f"Loading {name}, the driver's growth",
                    (most[0] - before) / 1e6,
                    "MB",
                    at_most=_MOST_GROWTH,
                )
            )
        return Report("load", {**placement(ex), "megabytes": megabytes, "repeats": repeats}, rows)


def _resident(process: Any) -> int:
    return int(process.memory_info().rss)


def _parts(count: int) -> Iterator[tuple[int, Any]]:
    random = np.random.default_rng(0)
    for first in range(0, count, _PART_ROWS):
        yield first, random.random((min(_PART_ROWS, count - first), _WIDTH), np.float32)


def _write_zarr(path: str, count: int) -> float:
    zarr, total = importlib.import_module("zarr"), 0.0
    array = zarr.create_array(path, shape=(count, _WIDTH), chunks=(_CHUNK_ROWS, _WIDTH), dtype="float32")
    for first, part in _parts(count):
        array[first : first + len(part)] = part
        total += part.sum(dtype=float)
    return total


def _write_parquet(path: str, count: int) -> float:
    arrow, parquet, total = (
        importlib.import_module("pyarrow"),
        importlib.import_module("pyarrow.parquet"),
        0.0,
    )
    os.mkdir(path)
    for first, part in _parts(count):
        table = arrow.table({"vector": arrow.FixedSizeListArray.from_arrays(part.reshape(-1), _WIDTH)})
        parquet.write_table(table, os.path.join(path, f"part-{first // _PART_ROWS}.parquet"))
        total += part.sum(dtype=float)
    return total


def _ours(ex: tr.Executor, path: str, total: float) -> float:
    loaded: list[Any] = []

    def load() -> None:
        loaded.append(ex.shard(path))
        loaded[0].token.result()

    taken = seconds(load)
    check(np.isclose(float(loaded.pop().sum(dtype="float64")), total, 1e-9), "Tensorrelay's load")
    ex.synchronize().result()
    return taken


def _theirs(read: Callable[[str], Any], path: str, total: float) -> float:
    blocks: list[Any] = []
    taken = seconds(lambda: blocks.extend(importlib.import_module("dask").compute(*read(path))))
    check(np.isclose(sum(block.sum(dtype=float) for block in blocks), total, 1e-9), "Dask's load")
    # Arrow would keep the pages for the next sample, and a program that loads its data once has none yet.
    blocks.clear()
    importlib.import_module("pyarrow").default_memory_pool().release_unused()
    return taken


def _dask_zarr(path: str) -> Any:
    return importlib.import_module("dask.array").from_zarr(path).to_delayed().flat


def _dask_parquet(path: str) -> Any:
    """A task a file. Dask's own reader would make a Python object of each row's list."""
    parquet, delayed = importlib.import_module("pyarrow.parquet"), importlib.import_module("dask").delayed

    def read(name: str) -> Any:
        column = parquet.ParquetFile(os.path.join(path, name)).read(use_threads=False)["vector"]
        values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return values.flatten().to_numpy().reshape(-1, _WIDTH)

    return [delayed(read)(name) for name in os.listdir(path)]
