"""Task Bench's minimum effective task granularity: the shortest task that still gets half of peak."""

import importlib
import math
import statistics
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import ray

import tensorrelay as tr
from tensorrelay.bench import _task_systems as systems
from tensorrelay.bench._figures import Axis, Figure, Panel, Point
from tensorrelay.bench._hardware import nodes, versions
from tensorrelay.bench._jobs_peers import dask_cluster
from tensorrelay.bench._measure import (
    Report,
    Row,
    check,
    confine,
    cores,
    faster,
    placement,
    require_peers,
    use_one_core,
)
from tensorrelay.bench._ray_peers import actors_on
from tensorrelay.bench._task_graph import PATTERNS, Run, TaskGraph, iteration_seconds

PEERS = ("distributed",)

STREAMED, REPLAYED = "Tensorrelay, streamed", "Tensorrelay, replayed"
ACTORS, COMPILED, DASK = "Ray actors", "Ray Compiled Graph", "Dask"
_COMPARED = ((STREAMED, ACTORS), (STREAMED, COMPILED), (STREAMED, DASK), (REPLAYED, COMPILED))
_TARGETS = {
    ("stencil", STREAMED, ACTORS): 10,
    ("stencil", STREAMED, COMPILED): 3,
    ("all-to-all", STREAMED, COMPILED): 3,
    ("stencil", REPLAYED, COMPILED): 5,
}

_SAMPLE_SECONDS = 0.15
_PILOTS = 3
"""Runs of an empty kernel. The first warms up, and each guesses better how many steps fill a sample."""
_MOST_STEPS = 100_000
"""Working out the answer takes about a microsecond a task."""
_LONGEST_TASK = 0.12
_ENOUGH = 0.8
"""The efficiency at which a curve ends."""
_PEAK_ITERATIONS, _PEAK_REPEATS = 10_000_000, 20

Curves = dict[str, dict[str, list[Point]]]
"""By pattern and system: each point's granularity in seconds, and its share of peak."""


def run(*, address: str | None, workers: int, repeats: int) -> Report:
    require_peers("bench metg", *PEERS)
    graphs = [TaskGraph(pattern, workers) for pattern in PATTERNS]
    notes = [
        "Task Bench: a column of tasks for each CPU worker, all systems running one C kernel on a core a "
        "process. Granularity is wall time x workers / tasks, and METG(50%) is the smallest that gets "
        "half of the bare kernel's rate."
    ]
    if workers == 2:
        notes.append(
            "With two workers, stencil and all-to-all have the same edges. Tensorrelay does the one by "
            "memcpy and the other by all_gather."
        )
    on_dask: dict[str, list[Point]] = {}
    if address is not None and workers > len(cores()):
        notes.append("Dask is left out: it runs on the driver's machine, which has too few cores.")
    else:
        if address is not None:
            notes.append("Dask ran on the driver's machine, against that machine's peak, not on the cluster.")
        on_dask = _dask_curves(graphs, repeats)

    with tr.Executor(workers, device="cpu", address=address) as ex:
        curves = _ray_curves(ex, graphs, repeats)
        settings, machines = {**placement(ex), "repeats": repeats, **versions("dask")}, nodes(ex)
    for pattern, curve in on_dask.items():
        curves[pattern][DASK] = curve
    rows, missing = _rows(curves, judged=workers == 2)
    return Report("metg", settings, rows, nodes=machines, notes=notes + missing, figures=[_figure(curves)])


def _dask_curves(graphs: Sequence[TaskGraph], repeats: int) -> dict[str, list[Point]]:
    with dask_cluster(graphs[0].width):
        client = importlib.import_module("distributed").get_client()
        for seat, worker in enumerate(client.nthreads()):
            client.run(use_one_core, seat, workers=[worker])
        peak = statistics.mean(client.run(iteration_seconds, _PEAK_ITERATIONS, _PEAK_REPEATS).values())
        return {graph.pattern: sweep(DASK, systems.dask(graph), graph, peak, repeats) for graph in graphs}


def _ray_curves(ex: tr.Executor, graphs: Sequence[TaskGraph], repeats: int) -> Curves:
    seats = confine(ex)
    calls = [ex.call(iteration_seconds, _PEAK_ITERATIONS, _PEAK_REPEATS, on=w.index) for w in ex.workers]
    peak = statistics.mean(call.result() for call in calls)
    curves: Curves = {}
    with actors_on(systems.Column, [worker.node for worker in ex.workers]) as actors:
        ray.get([actor.confine.remote(seat) for actor, seat in zip(actors, seats, strict=True)])
        for graph in graphs:
            curve, ours = partial(sweep, graph=graph, peak=peak, repeats=repeats), systems.Ours(ex, graph)
            runs = {
                STREAMED: ours.streamed,
                REPLAYED: ours.replayed,
                ACTORS: systems.ray_actors(actors, graph),
            }
            curves[graph.pattern] = {name: curve(name, each) for name, each in runs.items()}
            with systems.compiled_graph(actors, graph) as compiled:
                curves[graph.pattern][COMPILED] = curve(COMPILED, compiled)
    return curves


def sweep(name: str, system: Run, graph: TaskGraph, peak: float, repeats: int) -> list[Point]:
    """Doubles the kernel from well below the system's overhead. `peak` is the seconds of a bare iteration."""

    def granularity(iterations: int, guess: float, samples: int) -> float:
        steps = min(int(_SAMPLE_SECONDS / guess), _MOST_STEPS)
        steps = max(steps - steps % systems.UNROLLED, systems.UNROLLED)
        answer, times = graph.answer(steps, iterations), []
        for _ in range(samples):
            taken, row = system(steps, iterations)
            check(row == answer, f"{name} on the {graph.pattern} pattern")
            times.append(taken)
        return statistics.median(times) / steps

    overhead = math.inf
    for _ in range(_PILOTS):
        overhead = granularity(0, overhead, 1)
    iterations = 1 << max(round(math.log2(overhead / peak / 4)), 0)
    curve: list[Point] = []
    while not curve or (curve[-1][1] < _ENOUGH and iterations * peak < _LONGEST_TASK):
        taken = granularity(iterations, overhead + iterations * peak, repeats)
        if not curve and iterations * peak / taken >= 0.5 and iterations > 1:
            iterations = max(iterations // 4, 1)  # The overhead was overestimated.
            continue
        curve.append((taken, iterations * peak / taken))
        iterations *= 2
    # One more point where the curve crosses a half leaves less to the interpolation.
    if crossing := next((at for at, (_, share) in enumerate(curve) if share >= 0.5), 0):
        above = iterations >> (len(curve) - crossing)
        iterations = round(above / math.sqrt(2))
        taken = granularity(iterations, curve[crossing][0], repeats)
        curve.insert(crossing, (taken, iterations * peak / taken))
    return curve


def metg(curve: Sequence[Point]) -> float | None:
    """The least granularity at which the curve has half of peak, on straight lines between its points."""
    found = [taken for taken, share in curve if share >= 0.5]
    for (short, low), (long, high) in pairwise(curve):
        if low < 0.5 <= high:
            found.append(short + (long - short) * (0.5 - low) / (high - low))
    return min(found, default=None)


def _rows(curves: Curves, *, judged: bool) -> tuple[list[Row], list[str]]:
    rows, notes = [], []
    for pattern, by_system in curves.items():
        found = {}
        for name, curve in by_system.items():
            found[name] = metg(curve) or max(taken for taken, _ in curve)
            if metg(curve) is None:
                notes.append(
                    f"{name} never got half of peak on {pattern}: its METG is above the figure shown."
                )
        for mode, peer in _COMPARED:
            if peer in found:
                target = _TARGETS.get((pattern, mode, peer)) if judged else None
                work = f"METG(50%), {pattern}, {mode.rpartition(' ')[2]}"
                rows.append(faster(work, "us", found[mode], peer, found[peer], target))
    return rows, notes


def _figure(curves: Curves) -> Figure:
    panels = [
        Panel(pattern, {name: [(1e6 * x, 100 * y) for x, y in curve] for name, curve in by_system.items()})
        for pattern, by_system in curves.items()
    ]
    title = "Task Bench: efficiency by task granularity. METG(50%) is where a curve meets the dashed line"
    return Figure("metg", title, Axis("Task granularity, µs", "log"), Axis("% of peak"), panels, 50)
