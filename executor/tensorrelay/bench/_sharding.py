"""What a split tensor costs the calling thread as workers are added, and what a stencil sends."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensorrelay as tr
from tensorrelay.bench._measure import Report, Row, check, interleaved, within

_OPERATORS = 5
_SIDE = 64
_BURST = 50
"""Steps between two waits. So few never fill a queue, which would make the caller wait for the workers."""


def run(*, workers: int, steps: int, repeats: int) -> Report:
    few, some, many = 2, max(workers // 2, 1), workers
    host = np.random.default_rng(0).random((_SIDE, _SIDE))
    with contextlib.ExitStack() as stack:
        pools = {
            count: stack.enter_context(tr.Executor(count, device="cpu")) for count in {1, few, some, many}
        }
        split = {count: ex.shard(host) for count, ex in pools.items()}

        def timed(count: int, step: Callable[[Any], Any], x: Any) -> Callable[[], float]:
            return partial(_thread_seconds, pools[count], step, x, host, steps)

        times = interleaved(
            {
                "dense": timed(some, _expression, pools[some].create_dn_tensor(host)),
                "one": timed(1, _expression, split[1]),
                "some": timed(some, _expression, split[some]),
                "reshard few": timed(few, _reshard, split[few]),
                "reshard many": timed(many, _reshard, split[many]),
            },
            repeats,
        )
        sent = _stencil_bytes(pools[some], host)
    operator, ours = f"An operator on a tensor split over {some}, calling thread", times["some"] / _OPERATORS
    rows = [
        within(operator, "us", ours, "One worker", times["one"] / _OPERATORS, 1.3),
        within(operator, "us", ours, "A dense tensor", times["dense"] / _OPERATORS, 1.3),
        within(
            f"A reshard over {many}, calling thread",
            "us",
            times["reshard many"],
            "Two workers",
            times["reshard few"],
            2,
        ),
        Row(f"A stencil step over {some}, sent", sent, "bytes", at_most=2 * (some - 1) * host[0].nbytes),
    ]
    return Report("sharding", {"device": "cpu", "workers": workers, "steps": steps, "repeats": repeats}, rows)


def _expression(x: Any) -> Any:
    return (x * 2 + 1) * x - x / 4


def _reshard(x: Any) -> Any:
    return x if isinstance(x, np.ndarray) else x.reshard(1)


def _thread_seconds(ex: tr.Executor, step: Callable[[Any], Any], x: Any, host: Any, steps: int) -> float:
    """CPU time a step. Asking for its token launches each result."""
    spent, bursts = 0.0, -(-steps // _BURST)
    for _ in range(bursts):
        began = time.thread_time()
        for _ in range(_BURST):
            result = step(x)
            token = result.token
        spent += time.thread_time() - began
        token.result()
    check(np.array_equal(ex.read(result).result(), step(host)), "A step on a split tensor")
    return spent / bursts / _BURST


def _stencil_bytes(ex: tr.Executor, host: Any) -> int:
    def step(u: Any) -> Any:
        u = u * 0.5
        u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        return u

    before = ex.stats().result().sent_bytes
    check(np.array_equal(ex.read(step(ex.shard(host))).result(), step(host)), "The stencil")
    return ex.stats().result().sent_bytes - before
