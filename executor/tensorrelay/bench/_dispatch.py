"""What an op costs when its arithmetic costs nothing."""

import gc
import time

import numpy as np
import psutil

import tensorrelay as tr
from tensorrelay.bench import _waits
from tensorrelay.bench._measure import Report, Row, check, faster, interleaved, placement
from tensorrelay.bench._ray_peers import RayPeers

# 1 KiB of small whole numbers, whose sums are exact in float32.
_STEP = np.arange(256, dtype=np.float32) % 4
# Over a million ops this is less than one pointer an op.
_FLAT_MIB = 6


def run(*, device: str, ops: int, memory_ops: int, repeats: int) -> Report:
    # Slower contenders run fewer ops, so that every sample lasts about as long.
    graph_ops, ray_ops = max(1, ops // 10), max(1, ops // 100)
    with tr.Executor(1, device=device) as ex:
        peers = RayPeers(_STEP)
        times = interleaved(
            {
                "chain": lambda: _chain(ex, ops),
                "ray chain": lambda: peers.chain(ray_ops),
                "graph chain": lambda: peers.graph_chain(graph_ops),
            },
            repeats,
        )
        waits = _waits.rows(ex, _STEP, max(1, ops // 50), repeats)
        driver, worker = _memory_growth(ex, memory_ops)
        chain, churn = "Chain of dependent 1 KiB ops, an op", f"{memory_ops:,} ops on new tensors"
        rows = [
            faster(chain, "us", times["chain"], "Ray call with a token", times["ray chain"], 100),
            faster(chain, "us", times["chain"], "Ray Compiled Graph", times["graph chain"], 5),
            *waits,
            Row(f"{churn}, driver's growth", driver, "MiB", at_most=_FLAT_MIB),
            Row(f"{churn}, worker's growth", worker, "MiB", at_most=_FLAT_MIB),
        ]
        return Report(
            "dispatch", {**placement(ex), "ops": ops, "memory_ops": memory_ops, "repeats": repeats}, rows
        )


def _operands(ex: tr.Executor) -> tuple[tr.DenseTensor, tr.DenseTensor]:
    total, step = ex.create_dn_tensor(np.zeros_like(_STEP)), ex.create_dn_tensor(_STEP)
    ex.synchronize().result()
    return total, step


def _chain(ex: tr.Executor, ops: int) -> float:
    total, step = _operands(ex)
    began = time.perf_counter()
    for _ in range(ops):
        token = ex.tensor_op("add", total, step, total)
    token.result()
    took = time.perf_counter() - began
    check(np.array_equal(ex.read(total).result(), _STEP * ops), "The chain of ops")
    return took / ops


def _memory_growth(ex: tr.Executor, ops: int) -> tuple[float, float]:
    """Of the driver and the worker in MiB, from the point where their queues and pools have filled."""
    step = ex.create_dn_tensor(_STEP)
    live = ex.stats().result().live_tensors

    def churn(count: int) -> tuple[float, float]:
        for _ in range(count):
            fresh = ex.create_dn_tensor(shape=step.shape, dtype=step.dtype)
            ex.tensor_op("add", step, step, fresh)
        check(np.array_equal(ex.read(fresh).result(), _STEP * 2), "An op on a new tensor")
        del fresh
        ex.synchronize().result()
        return _resident_mib(), ex.call(_resident_mib, on=0).result()

    before, after = churn(max(1, ops // 10)), churn(ops)
    check(ex.stats().result().live_tensors <= live + 1, "Dropping tensors")
    return after[0] - before[0], after[1] - before[1]


def _resident_mib() -> float:
    gc.collect()
    return float(psutil.Process().memory_info().rss / 2**20)
