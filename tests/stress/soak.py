"""Runs random programs on two nodes for a while, and watches everybody's memory."""

import contextlib
import ctypes
import gc
import itertools
import os
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import psutil
import ray

import tensorrelay as tr
from tests.stress import rig
from tests.support.gates import eventually
from tests.support.programs import Program

GROWTH = 32 << 20
"""Allocators, and caches of bounded size, move this much without a leak."""
STORE = "object store"


class Soak(NamedTuple):
    programs: int
    ops: int
    memory: dict
    """For each process and the object store, the bytes used in the second quarter and in the last."""

    @property
    def growing(self):
        return [name for name, (early, late) in self.memory.items() if late - early > GROWTH]


def run(seconds, seed):
    nodes, samples, ops = rig.two_nodes(), defaultdict(list), 0
    nodes.restore()
    with tr.Executor(2, device="cpu") as ex:
        pids = {
            "driver": os.getpid(),
            **{f"worker {w.index}": w.pid for w in ex.workers},
            "relay": _relay(ex),
        }
        deadline = time.monotonic() + seconds
        for number in itertools.count():
            if time.monotonic() > deadline and number >= 8:
                break
            with rig.noting(seed + number):
                ops += _one_program(nodes, ex, seed + number) + _burst(ex, seed + number)
                rig.check_nothing_is_left(ex)
            gc.collect()  # A program and its entries form cycles.
            ctypes.CDLL(None).malloc_trim(0)  # The model's arrays are in this process, and leave holes.
            for name, pid in pids.items():
                usage = psutil.Process(pid).memory_info()
                # Pages of the store that a process has ever touched count as resident, and are not its own.
                samples[name].append(usage.rss - getattr(usage, "shared", 0))
            samples[STORE].append(_stored_bytes())
        eventually(lambda: _stored_bytes() < 1 << 16, rig.PATIENCE)
    quarter = number // 4
    memory = {
        name: (statistics.median(series[quarter : 2 * quarter]), statistics.median(series[-quarter:]))
        for name, series in samples.items()
    }
    return Soak(number, ops, memory)


def _one_program(nodes, ex, seed):
    program, refs = Program(ex, seed, rig.SIDES[seed % len(rig.SIDES)], nodes.gate, faults=seed % 3 > 0), []
    for _ in range(program.random.randint(20, 200)):
        program.step()
        rig.maybe_take_ref(program, refs)
        if program.random.random() < 0.1:
            with contextlib.suppress(TimeoutError, tr.Error):
                program.entries[-1].token.result(program.random.choice([0, 0.001, 0.01]))
    rig.check(program, refs)
    return len(program.entries)


def _burst(ex, seed, length=1000):
    """Enough small ops, of enough layouts, that a few bytes kept for each one would show."""
    starts = np.random.default_rng(seed).integers(0, 1 << 16, length)
    counts = ex.create_dn_tensor(shape=1 << 16, dtype="int32", on=seed % 2)
    for start in starts.tolist():
        cell = counts[start : start + 1]
        ex.tensor_op("add", cell, ex.create_dn_tensor(np.ones(1, np.int32), on=cell.worker), cell)
    np.testing.assert_array_equal(
        ex.read(counts).result(rig.PATIENCE), np.bincount(starts, minlength=1 << 16)
    )
    return 2 * length


def _relay(ex):
    ray.get(ex.call(time.sleep, 0.1, after=[ray.put(None)]).ref, timeout=rig.PATIENCE)
    relay = ex._stream.client.transport._promises._relay
    return ray.get(relay.__ray_call__.remote(lambda _: os.getpid()), timeout=rig.PATIENCE)


def _stored_bytes():
    name = "object_store_memory"
    return ray.cluster_resources()[name] - ray.available_resources().get(name, 0)
