"""Weak scaling on simulated devices: CPU workers whose kernel takes a set time and no processor.

So a few cores can carry many workers, and what remains is the cost of the driver and of the links.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensorrelay as tr
from tensorrelay.bench._figures import Axis, Figure, Panel
from tensorrelay.bench._hardware import nodes
from tensorrelay.bench._measure import Report, Row, check, doublings, interleaved, placement, seconds

PEERS = ()

_LENGTHS_MS = (0.2, 1, 5)
_TARGET = (5, 16)
_MODES = ("streamed", "replayed")
_SAMPLE_SECONDS = 0.3
_LEAST_ITERATIONS = 150
"""Enough that starting every worker, and hearing from it at the end, counts for little."""
_ROWS, _COLUMNS = 8, 128
"""Of each worker's shard. A row is 1 KiB."""
_PILOT_ITERATIONS = 3

# Linux lets a sleep end 50 us late unless its thread says otherwise, and a signal may end one early.
_SOURCE = """
#include <errno.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <time.h>
void occupy(uint64_t *shard, int64_t *occupied, int64_t nanoseconds) {
    struct timespec left = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    prctl(PR_SET_TIMERSLACK, 1);
    while (clock_nanosleep(CLOCK_MONOTONIC, 0, &left, &left) == EINTR) {}
    *occupied += nanoseconds;
}
"""

Times = dict[tuple[str, float, int], float]
"""Seconds a step, by mode, the kernel's milliseconds, and workers."""


class _Stencil:
    """On the first `count` workers. A step exchanges halos, mixes rows, and occupies each device."""

    def __init__(self, ex: tr.Executor, kernel: int, count: int, milliseconds: float) -> None:
        self._ex, self._kernel, self._nanoseconds = ex, kernel, round(milliseconds * 1e6)
        # Integers that wrap never settle, so one stale halo shows however many steps follow it.
        self._expected = np.random.default_rng(0).integers(
            1 << 62, size=(_ROWS * count, _COLUMNS), dtype="u8"
        )
        parts = enumerate(np.split(self._expected, count))
        self._u = ex.from_shards([ex.create_dn_tensor(part, on=worker) for worker, part in parts])
        self._v, self._steps = self._u.copy(), 0
        self._occupied = [ex.zeros(1, dtype="int64", on=worker) for worker in range(count)]
        with ex.capture() as self._graph:
            self._two_steps()

    def _two_steps(self) -> None:
        """Afterwards each tensor has its first role again."""
        for u, v in (self._u, self._v), (self._v, self._u):
            v[1:-1] = _mixed(u)
            for shard, occupied in zip(v.shards, self._occupied, strict=True):
                self._ex.launch(self._kernel, shard, occupied, self._nanoseconds)

    def _play(self, mode: str, iterations: int) -> None:
        if mode == "replayed":
            self._graph.replay(times=iterations).result()
            return
        for _ in range(iterations):
            self._two_steps()
        self._ex.synchronize().result()

    def step_seconds(
        self, mode: str, iterations: int, clock: Callable[[Callable[[], None]], float] = seconds
    ) -> float:
        taken = clock(partial(self._play, mode, iterations))
        for _ in range(2 * iterations):
            self._expected[1:-1] = _mixed(self._expected)
        self._steps += 2 * iterations
        grid, *occupied = (read.result() for read in [*map(self._ex.read, (self._u, *self._occupied))])
        check(np.array_equal(grid, self._expected), f"The {mode} stencil")
        check(all(each == self._steps * self._nanoseconds for each in occupied), f"A {mode} device")
        return taken / (2 * iterations)

    def sampler(self, mode: str) -> Callable[[], float]:
        """Its first sample is short, and each sets how many iterations the next needs."""
        iterations = _PILOT_ITERATIONS

        def sample() -> float:
            nonlocal iterations
            taken = self.step_seconds(mode, iterations)
            iterations = _iterations(taken)
            return taken

        return sample


def _register(ex: tr.Executor) -> int:
    return ex.kernels.register("occupy", 1, tr.KernelPrecision.U64, tr.KernelTarget.CPU, 0, [], _SOURCE)


def _iterations(step_seconds: float) -> int:
    return max(round(_SAMPLE_SECONDS / (2 * step_seconds)), _LEAST_ITERATIONS)


def _mixed(u: Any) -> Any:
    return u[:-2] + 3 * u[1:-1] + 2 * u[2:]


def run(*, address: str | None, workers: int, repeats: int) -> Report:
    counts, times = doublings(workers), Times()
    with tr.Executor(workers, device="cpu", address=address) as ex:
        kernel = _register(ex)
        for length in _LENGTHS_MS:
            stencils = {count: _Stencil(ex, kernel, count, length) for count in counts}
            for stencil in stencils.values():
                stencil.step_seconds("replayed", 1)  # Loads the kernels, so that the pilots time steps.
            samplers = {(mode, length, n): stencils[n].sampler(mode) for mode in _MODES for n in counts}
            times |= interleaved(samplers, repeats)
        rows = _efficiencies(times, workers) + _costs(ex, stencils[workers], times)
        settings, machines = {**placement(ex), "repeats": repeats}, nodes(ex)
    note = (
        "Simulated devices: CPU workers whose kernel sleeps. A step exchanges 1 KiB halos with both "
        "neighbours, runs a small stencil, and then that kernel. Efficiency is one worker's time for a step "
        "over that of all, in the same mode. No GPU is involved."
    )
    return Report("devices", settings, rows, nodes=machines, notes=[note], figures=[_figure(times, counts)])


def _efficiency(times: Times, mode: str, length: float, count: int) -> float:
    return 100 * times[mode, length, 1] / times[mode, length, count]


def _efficiencies(times: Times, workers: int) -> list[Row]:
    rows = []
    for mode in _MODES:
        for length in _LENGTHS_MS:
            work, key = f"{workers} simulated devices, {length:g} ms steps, {mode}", (mode, length, workers)
            one, every = 1e3 * times[mode, length, 1], 1e3 * times[key]
            target = 0.85 if key[1:] == _TARGET else None
            rows.append(Row(work, every, "ms", "One device", one, "speed", one / every, at_least=target))
    return rows


def _costs(ex: tr.Executor, stencil: _Stencil, times: Times) -> list[Row]:
    """What a model of a larger cluster needs: the CPU time of whole processes, Ray's threads included."""
    count = len(ex.workers)

    def on_driver(work: Callable[[], None]) -> float:
        began = time.process_time()
        work()
        return time.process_time() - began

    def on_workers(work: Callable[[], None]) -> float:
        def spent() -> float:
            calls = [ex.call(time.process_time, on=worker) for worker in range(count)]
            return float(sum(call.result() for call in calls))

        began = spent()
        work()
        return spent() - began

    def each_device(mode: str, clock: Callable[[Callable[[], None]], float]) -> float:
        iterations = _iterations(times[mode, _LENGTHS_MS[-1], count])
        return 1e6 * stencil.step_seconds(mode, iterations, clock) / count

    start = 2e6 * np.median([stencil.step_seconds("replayed", 1, on_driver) for _ in range(5)]) / count
    return [
        Row("The driver's CPU time for a device's step, streamed", each_device("streamed", on_driver), "us"),
        Row("The driver's CPU time for a device, once a replay", float(start), "us"),
        *(
            Row(f"A worker's CPU time for a step, {mode}", each_device(mode, on_workers), "us")
            for mode in _MODES
        ),
    ]


def _figure(times: Times, counts: list[int]) -> Figure:
    panels = [
        Panel(
            f"{length:g} ms steps",
            {mode: [(count, _efficiency(times, mode, length, count)) for count in counts] for mode in _MODES},
        )
        for length in _LENGTHS_MS
    ]
    title = "Weak scaling on simulated devices, with halos"
    return Figure("devices", title, Axis("Simulated devices", "counts"), Axis("Efficiency, %"), panels, 85)
