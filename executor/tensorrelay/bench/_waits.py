"""What it costs to wait for a small result: one caller at a time, and many at once."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.bench._measure import Row, check, faster, interleaved

CLIENTS = 64
_SLOWER = 4
"""Ray's actor gets this many times fewer requests, so that every sample lasts about as long."""

Request = Callable[[float], Awaitable[Any]]


class _Server:
    """Does each request in one call, on arrays that stay in the actor."""

    def __init__(self, x: NDArray[np.float32]) -> None:
        self._x, self._bias = x, -x[::-1].copy()

    def increment(self) -> NDArray[np.float32]:
        return self._x + 1

    def total(self) -> float:
        return float(self._x.sum())

    def layer(self, scale: float) -> NDArray[np.float32]:
        result: NDArray[np.float32] = np.maximum(self._x * scale + self._bias, 0)
        return result


def rows(ex: tr.Executor, host: NDArray[np.float32], waits: int, repeats: int) -> list[Row]:
    """`host` holds small whole numbers."""
    # Recording each call for the dashboard would slow Ray.
    server: Any = ray.remote(_Server)
    actor, local = server.options(num_cpus=0, enable_task_events=False).remote(host), _Server(host)
    x, bias = ex.create_dn_tensor(host), ex.create_dn_tensor(-host[::-1])
    few = max(waits // _SLOWER, 1)

    def layer(scale: float) -> Awaitable[Any]:
        return ex.read(tr.maximum(x * scale + bias, 0))

    times = interleaved(
        {
            "awaited": lambda: asyncio.run(_awaited(lambda: ex.read(x + 1), local.increment(), waits)),
            "ray awaited": lambda: asyncio.run(_awaited(actor.increment.remote, local.increment(), few)),
            "blocked": lambda: _blocked(lambda: float(x.sum()), local.total(), waits),
            "ray blocked": lambda: _blocked(lambda: ray.get(actor.total.remote()), local.total(), few),
            "clients": lambda: asyncio.run(_served(layer, local, 4 * waits)),
            "ray clients": lambda: asyncio.run(_served(actor.layer.remote, local, 4 * few)),
        },
        repeats,
    )
    peer, clients = "Ray actor call", f"{CLIENTS} asyncio clients of three ops and a read, a request"
    return [
        faster("await ex.read(x + 1) on 1 KiB", "us", times["awaited"], peer, times["ray awaited"], 4),
        faster("float(x.sum()) on 1 KiB", "us", times["blocked"], peer, times["ray blocked"]),
        faster(clients, "us", times["clients"], peer, times["ray clients"], 4),
    ]


async def _awaited(submit: Callable[[], Awaitable[Any]], expected: NDArray[Any], waits: int) -> float:
    times = []
    for _ in range(waits):
        began = time.perf_counter()
        result = await submit()
        times.append(time.perf_counter() - began)
    check(np.array_equal(result, expected), "The awaited op")
    return statistics.median(times)


def _blocked(call: Callable[[], float], expected: float, waits: int) -> float:
    times = []
    for _ in range(waits):
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    check(result == expected, "The sum")
    return statistics.median(times)


async def _served(request: Request, reference: _Server, requests: int) -> float:
    """Seconds a request, while each client waits for one answer before it asks again."""
    each = max(requests // CLIENTS, 1)

    async def client(number: int) -> Any:
        for step in range(each):
            answer = await request(float(number + step))
        return answer

    began = time.perf_counter()
    answers = await asyncio.gather(*map(client, range(CLIENTS)))
    took = time.perf_counter() - began
    for number, answer in enumerate(answers):
        check(np.array_equal(answer, reference.layer(number + each - 1)), "A client's request")
    return took / (each * CLIENTS)
