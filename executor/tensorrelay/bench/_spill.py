"""A loop over more data than the workers may hold: against Dask Array, or on a GPU against the bus."""

import importlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import tensorrelay as tr
from tensorrelay.bench._jobs_peers import dask_cluster
from tensorrelay.bench._measure import (
    Report,
    Row,
    check,
    faster,
    interleaved,
    peak,
    placement,
    require_peers,
    resident_in,
    seconds,
)

OVERHEAD_MIB = 64
"""What a worker may grow by beyond `memory_limit`."""
_IDLE_SECONDS = 2
"""After this long a worker keeps no freed memory for the next op."""
_TENSORS = 32
_PASSES = 3
_PERIOD = 1024
"""Each tensor repeats a pattern of this length, so that NumPy can check it without the memory."""
_CHUNK_BYTES = 16 << 20


def run(*, megabytes: int, workers: int, spill_dir: str | None, device: str, repeats: int) -> Report:
    limit = megabytes << 20
    with tempfile.TemporaryDirectory(dir=spill_dir) as folder:
        if device == "cuda":
            with tr.Executor(1, device=device, memory_limit=limit) as ex:
                rows, settings = _on_the_bus(ex, limit, repeats), placement(ex)
        else:
            require_peers("bench spill", "distributed")
            with tr.Executor(workers, device=device, memory_limit=limit, spill_dir=folder) as ex:
                rows, settings = _against_dask(ex, limit, folder, repeats), placement(ex)
    return Report("spill", {**settings, "megabytes": megabytes, "repeats": repeats}, rows)


def _make(xp: Any, rows: int, number: int, **options: Any) -> Any:
    return xp.zeros((rows, _PERIOD), **options) + (xp.arange(_PERIOD) + float(number))


def _step(x: Any) -> Any:
    return x * 0.5 + 1


def _loop(tensors: list[Any]) -> list[float]:
    """Each pass rewrites every tensor, and ends with their total on the host."""
    totals = []
    for _ in range(_PASSES):
        sums = []
        for at in range(len(tensors)):
            tensors[at] = _step(tensors[at])
            sums.append(tensors[at].sum())
        totals.append(float(sum(sums)))
    return totals


def _against_dask(ex: tr.Executor, limit: int, folder: str, repeats: int) -> list[Row]:
    workers = len(ex.workers)
    rows = 4 * limit * workers // (_TENSORS * 8 * _PERIOD)
    expected = np.multiply(_loop([_make(np, 1, at) for at in range(_TENSORS)]), rows)
    _loop([_make(tr.numpy, rows, 0)])  # It loads the kernels, whose compiler would count as memory.
    ex.synchronize().result()
    time.sleep(_IDLE_SECONDS)
    residents = [resident_in([worker.pid]) for worker in ex.workers]
    idle, growth = [resident() for resident in residents], []

    def ours() -> float:
        totals: list[float] = []
        with peak(lambda: max(now() - before for now, before in zip(residents, idle, strict=True))) as most:
            tensors = [_make(tr.numpy, rows, at) for at in range(_TENSORS)]
            ex.synchronize().result()
            taken = seconds(lambda: totals.extend(_loop(tensors)))
        check(np.allclose(totals, expected, 1e-9), "the loop")
        growth.append(most[0])
        return taken

    with _spilling_cluster(workers, limit, folder) as client:
        times = interleaved({"ours": ours, "Dask": partial(_in_dask, client, rows, expected)}, repeats)
    work = f"{_PASSES} passes over four times memory_limit"
    return [
        faster(work, "ms", times["ours"], "Dask Array", times["Dask"], 2),
        Row(
            "A worker's peak beyond memory_limit", (max(growth) - limit) / 2**20, "MiB", at_most=OVERHEAD_MIB
        ),
    ]


@contextmanager
def _spilling_cluster(workers: int, limit: int, folder: str) -> Iterator[Any]:
    """Only Dask's distributed scheduler spills. It gets the whole limit for its chunks, and never pauses."""
    dask = importlib.import_module("dask")
    memory = {"target": 1.0, "spill": False, "pause": False, "terminate": False, "spill-compression": False}
    with (
        dask.config.set({f"distributed.worker.memory.{name}": value for name, value in memory.items()}),
        dask_cluster(workers, memory_limit=limit, local_directory=folder) as client,
    ):
        yield client


def _in_dask(client: Any, rows: int, expected: Any) -> float:
    """A pass is one graph, which sums each new chunk as it is made and lets go of the old one."""
    da, wait = importlib.import_module("dask.array"), importlib.import_module("distributed").wait
    chunk = min(_CHUNK_BYTES // (8 * _PERIOD), -(-rows // len(client.nthreads())))
    tensors = client.persist([_make(da, rows, at, chunks=(chunk, -1)) for at in range(_TENSORS)])
    wait(tensors)
    totals, began = [], time.perf_counter()
    for _ in range(_PASSES):
        tensors = [*map(_step, tensors)]
        *tensors, total = client.persist([*tensors, da.stack([each.sum() for each in tensors]).sum()])
        totals.append(float(total.compute()))
    taken = time.perf_counter() - began
    check(np.allclose(totals, expected, 1e-9), "the loop on Dask")
    return taken


def _on_the_bus(ex: tr.Executor, limit: int, repeats: int) -> list[Row]:
    rows = 2 * limit // (_TENSORS * 8 * _PERIOD)
    tensors = [_make(tr.numpy, rows, at) for at in range(_TENSORS)]
    expected = rows * sum(_make(np, 1, at).sum() for at in range(_TENSORS))

    def ours() -> float:
        before, totals = ex.stats().result().spilled_bytes, list[float]()
        taken = seconds(lambda: totals.append(_total(tensors)))
        check(np.allclose(totals, expected, 1e-9), "the pass")
        # As much comes in as leaves. What stayed on the card crossed no bus, and does not count.
        return (ex.stats().result().spilled_bytes - before) / taken / 1e9

    bus = partial(ex.call, _pinned_rate, tensors[0].nbytes, on=0)
    rates = interleaved({"ours": ours, "bus": lambda: bus().result()}, repeats)
    work, ratio = "A pass over twice memory_limit", rates["ours"] / rates["bus"]
    return [Row(work, rates["ours"], "GB/s", "Pinned copies", rates["bus"], "speed", ratio, at_least=0.7)]


def _total(tensors: Sequence[Any]) -> float:
    return float(sum([each.sum() for each in tensors]))


def _pinned_rate(nbytes: int) -> float:
    """On the worker: GB/s from pinned memory to the card."""
    cuda = importlib.import_module("cupy").cuda
    host, device, stream = cuda.PinnedMemory(nbytes), cuda.Memory(nbytes), cuda.get_current_stream()

    def copy() -> None:
        for _ in range(_TENSORS):
            cuda.runtime.memcpyAsync(
                device.ptr, host.ptr, nbytes, cuda.runtime.memcpyHostToDevice, stream.ptr
            )
        stream.synchronize()

    stream.synchronize()
    return _TENSORS * nbytes / seconds(copy) / 1e9
