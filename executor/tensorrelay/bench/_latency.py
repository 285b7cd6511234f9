"""How late an event loop runs while Tensorrelay does its heaviest work beside it."""

import asyncio
import itertools
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.bench._measure import Report, Row, check, placement

_TICK_SECONDS = 0.010
_LIMIT_MS = 50
_IDLE_SECONDS = 0.5
# A Ray that was already running may hold some of these compiled.
_KERNELS = list(itertools.product(("float16", "float32", "float64", "int16", "int32"), ("min", "max", "mul")))


def run(*, device: str, megabytes: int, repeats: int) -> Report:
    with tempfile.TemporaryDirectory() as empty, tr.Executor(1, device=device, cache_dir=empty) as ex:
        rows = asyncio.run(_rows(ex, megabytes, repeats))
        return Report("latency", {**placement(ex), "megabytes": megabytes, "repeats": repeats}, rows)


async def _rows(ex: tr.Executor, megabytes: int, repeats: int) -> list[Row]:
    await ex.synchronize()
    idle, _ = await _lateness(partial(asyncio.sleep, _IDLE_SECONDS))
    compiling = await _cold_compile(ex)

    host = np.arange(megabytes * 250_000, dtype=np.uint32)
    uploading = reading = 0.0
    for _ in range(repeats):
        late, tensor = await _lateness(partial(_upload, ex, host))
        uploading = max(uploading, late)
        late, back = await _lateness(partial(ex.read, tensor))
        reading = max(reading, late)
        check(np.array_equal(back, host), "An upload and a read")
        del tensor, back

    return [
        Row("Latest 10 ms tick, idle", idle, "ms"),
        Row(
            f"Latest 10 ms tick, {megabytes:,} MB upload with copy=False", uploading, "ms", at_most=_LIMIT_MS
        ),
        Row(f"Latest 10 ms tick, {megabytes:,} MB read", reading, "ms", at_most=_LIMIT_MS),
        Row("Latest 10 ms tick, cold compile", compiling, "ms", at_most=_LIMIT_MS),
    ]


async def _upload(ex: tr.Executor, host: NDArray[Any]) -> tr.DenseTensor:
    tensor = ex.create_dn_tensor(host, copy=False)
    await tensor.token
    return tensor


async def _cold_compile(ex: tr.Executor) -> float:
    for dtype, op in _KERNELS:
        host = np.arange(32, dtype=dtype)
        tensor, out = ex.create_dn_tensor(host), ex.create_dn_tensor(host)
        before = (await ex.stats()).compiles
        late, _ = await _lateness(partial(ex.tensor_op, op, tensor, tensor, out))
        check(np.array_equal(await ex.read(out), host * host if op == "mul" else host), "A new kernel")
        if (await ex.stats()).compiles > before:
            return late
    raise tr.UsageError("bench latency: this Ray has already compiled every kernel it tries; use a new one")


async def _lateness(work: Callable[[], Awaitable[Any]]) -> tuple[float, Any]:
    """The most milliseconds that a tick came late from the call to its result, and that result."""
    latest, finished = 0.0, False

    async def tick() -> None:
        nonlocal latest
        while not finished:
            due = time.perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            latest = max(latest, time.perf_counter() - due)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)  # A tick is now due, so a call that blocks makes it late.
    try:
        result = await work()
    finally:
        finished = True
        await ticker
    return latest * 1e3, result
