"""The iterative jobs against Dask Array, NumPy and SciPy, and against a tenth of their own size."""

import re
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import tensorrelay as tr
from tensorrelay.bench import _jobs_peers as peers
from tensorrelay.bench._jobs_peers import Array
from tensorrelay.bench._measure import (
    Report,
    Row,
    check,
    cores,
    each,
    faster,
    interleaved,
    placement,
    require_peers,
    seconds,
    use_cores,
    within,
)
from tensorrelay.bench._workloads import HeatWork, KMeansWork, SearchWork, SolveWork, Work, sampler

WORKERS = 2
_PRODUCTS = 5


def run(*, device: str, megabytes: int, repeats: int) -> Report:
    require_peers("bench jobs", "dask.array", "distributed", "scipy")
    nbytes = megabytes * 10**6
    kinds: list[Callable[[int], Work]] = [KMeansWork, HeatWork, SolveWork]
    works = [kind(nbytes) for kind in kinds]
    answers = [work.alone() for work in works]
    # Neither cluster runs while the other is timed: even an idle one takes some of two cores.
    with peers.dask_cluster(WORKERS):
        dask = [_dask_times(work, answer, repeats) for work, answer in zip(works, answers, strict=True)]

    rows = []
    with tr.Executor(1, device="cpu") as lone:  # It also keeps Ray up from one job to the next.
        for kind, work, answer, times in zip(kinds, works, answers, dask, strict=True):
            with tr.Executor(WORKERS, device=device) as ex:
                rows += _rows(ex, kind(nbytes // 10), work, answer, times, repeats)
                place = placement(ex)
        with tr.Executor(WORKERS, device=device) as ex:
            rows += [_traced(ex, work, repeats) for work in (*works, SearchWork(nbytes))]
        rows.append(_spmv(lone, SolveWork(nbytes), repeats))
    versions = {name: metadata.version(name) for name in ("dask", "scipy")}
    return Report("jobs", {**place, "megabytes": megabytes, "repeats": repeats, **versions}, rows)


def _dask_times(work: Work, answer: Array, repeats: int) -> dict[str, float]:
    samplers = {name: sampler(name, work, form, answer) for name, form in work.dask().items()}
    return interleaved(samplers, repeats) if samplers else {}


def _rows(
    ex: tr.Executor, tenth: Work, work: Work, answer: Array, dask: dict[str, float], repeats: int
) -> list[Row]:
    idle = _peak_bytes(ex)
    tenth.ours(ex)()
    small_peak = _peak_bytes(ex) - idle
    (full := work.ours(ex))()
    peak, growth = _peak_bytes(ex) - idle, round(work.size / tenth.size, 2)
    samplers = {
        "ours": sampler("Tensorrelay", work, full, answer),
        "small": sampler("Tensorrelay", tenth, tenth.ours(ex), tenth.alone()),
        "alone": sampler(work.peer, work, lambda: partial(np.asarray, work.alone()), answer),
    }
    ours, small, alone = interleaved(samplers, repeats).values()

    rows = [faster(work.label, "ms", ours, "Dask", min(dask.values()), 3)] if dask else []
    rows.append(faster(work.label, "ms", ours, work.peer, alone, 1))
    name, peer = work.label.partition(",")[0], "A tenth of the size"
    rows.append(within(f"{name}, time", "ms", ours, peer, small, growth))
    if ex.workers[0].device == "cpu":
        ratio = peak / max(small_peak, 1)
        rows.append(
            Row(
                f"{name}, peak memory",
                peak / 1e6,
                "MB",
                peer,
                small_peak / 1e6,
                "memory",
                ratio,
                at_most=growth,
            )
        )
    return rows


def _traced(ex: tr.Executor, work: Work, repeats: int) -> Row:
    """Collecting the timelines and writing the file are part of the time."""
    form = work.ours(ex)

    def traced() -> None:
        with tempfile.TemporaryDirectory() as folder, ex.trace(Path(folder, "trace.json")):
            form()

    on, off = interleaved({"on": partial(seconds, traced), "off": partial(seconds, form)}, repeats).values()
    return within(f"{work.label.partition(',')[0]}, traced", "ms", on, "Not traced", off, 1.1)


def _peak_bytes(ex: tr.Executor) -> int:
    """The sum of the most that each worker's process has ever had resident."""
    reports = [ex.call(Path("/proc/self/status").read_text, on=worker.index) for worker in ex.workers]
    return sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", report.result())[0]) for report in reports)


def _spmv(ex: tr.Executor, work: SolveWork, repeats: int) -> Row:
    host: Any = np.random.default_rng(0).standard_normal(len(work.b))
    a, x, y = ex.create_sp_mat(work.matrix), ex.create_dn_tensor(host), ex.zeros(len(host))
    ex.call(use_cores, cores()[-1:], on=0).result()
    times = interleaved(
        {
            "ours": lambda: each(lambda: ex.spmv(a, x, y), _PRODUCTS, tr.Token.result),
            "theirs": lambda: each(lambda: work.matrix @ host, _PRODUCTS),
        },
        repeats,
    )
    check(np.allclose(ex.read(y).result(), work.matrix @ host), "spmv")
    return within(f"spmv, {work.size:,} entries, one core", "ms", times["ours"], "SciPy", times["theirs"], 1)
