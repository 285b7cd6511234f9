"""Each part of plain `tensorrelay bench`, at sizes whose times mean nothing."""

import importlib
import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import tensorrelay as tr
from tensorrelay.bench import _devices, _jobs_peers, _metg, _replay, _scaling, _task_systems
from tensorrelay.bench._measure import WrongResultError, confine, doublings
from tensorrelay.bench._task_graph import PATTERNS
from tensorrelay.bench._workloads import sampler
from tensorrelay.cli import main

pytestmark = pytest.mark.slow

FULL = bool(os.environ.get("TENSORRELAY_TEST_FULL"))


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    sizes = {
        _replay: {"_ITERATIONS": 3, "_ROUND_TRIPS": 3, "_COPIES": 2, "_MIB": 1, "GRAPH_OPS": 4},
        _task_systems: {"UNROLLED": 3},
        _metg: {"_SAMPLE_SECONDS": 0, "_LONGEST_TASK": 0, "_PEAK_ITERATIONS": 100_000, "_PILOTS": 1},
        _devices: {
            "_SAMPLE_SECONDS": 0,
            "_LEAST_ITERATIONS": 2,
            "_LENGTHS_MS": (5,),
        },
    }
    for module, values in sizes.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


def bench(*words):
    result = CliRunner().invoke(main, ["bench", *words, "--repeats=1", "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def targets(report):
    rows = [row for row in report["rows"] if row["met"] is not None]
    return [(row["peer"], row["at_least"] or row["at_most"]) for row in rows]


def curves(figure):
    return {
        panel["title"]: {name: [x for x, _ in points] for name, points in panel["curves"].items()}
        for panel in figure["panels"]
    }


def test_replay_judges_the_op_the_hop_and_the_copy_on_the_cluster_that_is_named(cluster):
    report = bench("replay", "--device=cpu", f"--address={cluster.get_runtime_context().gcs_address}")
    copies = [("Plain copy", 2.5)] * 2
    assert targets(report) == [("NumPy in the same process", 4), ("Ray Compiled Graph", 5), *copies]
    (node,) = report["nodes"]
    assert node["node"] == cluster.nodes()[0]["NodeID"]
    assert (node["cores"], node["gpus"], node["ray"]) == (os.cpu_count(), 1, cluster.__version__)


def test_a_replayed_op_is_judged_against_its_own_devices_library(ex):
    row = _replay._op(ex, 1)
    peer, target = {"cpu": ("NumPy", 4), "cuda": ("CuPy", 3)}[ex.workers[0].device]
    assert (row.peer, row.at_least) == (f"{peer} in the same process", target)


def test_a_replay_that_runs_an_iteration_too_few_is_caught(cpu_ex, monkeypatch):
    replay = tr.Graph.replay
    monkeypatch.setattr(tr.Graph, "replay", lambda graph, times: replay(graph, times=times - 1))
    with pytest.raises(WrongResultError, match="The replayed op"):
        _replay._op(cpu_ex, 1)


@pytest.mark.parametrize("workers", [2, 4] if FULL else [2])
def test_every_system_runs_every_pattern_of_task_bench(cluster, workers):
    report = bench("metg", f"--workers={workers}")
    graph = [("Ray Compiled Graph", least) for least in (3, 5, 3)]
    assert targets(report) == ([("Ray actors", 10), *graph] if workers == 2 else [])
    (figure,) = report["figures"]
    systems = {_metg.STREAMED, _metg.REPLAYED, _metg.ACTORS, _metg.COMPILED, _metg.DASK}
    assert {pattern: set(found) for pattern, found in curves(figure).items()} == dict.fromkeys(
        PATTERNS, systems
    )


def test_scaling_runs_each_job_beside_its_peers_and_judges_search_and_k_means(cluster):
    report = bench("scaling", "--megabytes=1", "--device=cpu", "--workers=2")
    assert targets(report) == [("One worker", 1.7)] * 2
    strong, weak = map(curves, report["figures"])
    ours, peer = {"Tensorrelay": [1, 2]}, [1, 2][: len(os.sched_getaffinity(0))]
    dense = {**ours, "Dask": peer}
    assert weak == {"search": {**ours, "Faiss": peer}, "k-means": dense, "solve": ours, "heat": dense}
    alone = {"k-means": {"NumPy": [1]}, "solve": {"SciPy cg": [1]}, "heat": {"NumPy": [1]}}
    assert strong == {job: {**found, **alone.get(job, {})} for job, found in weak.items()}


@pytest.mark.parametrize("job", _scaling._JOBS)
def test_a_job_with_one_wrong_value_is_caught(job):
    work = _scaling._JOBS[job](100_000)
    answer, wrong = work.alone(), work.alone().copy()
    wrong.flat[wrong.size // 2] += 1 if wrong.flat[wrong.size // 2] < 1 else -1
    assert sampler("Right", work, lambda: answer.copy, answer)() > 0
    with pytest.raises(WrongResultError, match=f"Wrong's {job}"):
        sampler("Wrong", work, lambda: wrong.copy, answer)()


@pytest.mark.parametrize("workers", [3, 16] if FULL else [3])
def test_simulated_devices_are_labelled_and_only_sixteen_have_a_target(cluster, workers):
    report = bench("devices", f"--workers={workers}")
    counts = doublings(workers)
    assert curves(report["figures"][0]) == {"5 ms steps": {"streamed": counts, "replayed": counts}}
    assert targets(report) == ([("One device", 0.85)] * 2 if workers == 16 else [])
    assert all("simulated devices" in row["work"] for row in report["rows"] if row["peer"])


def test_the_efficiency_of_devices_is_against_one_in_the_same_mode():
    times = {
        ("streamed", 5, 1): 6,
        ("streamed", 5, 16): 12,
        ("replayed", 5, 1): 5.1,
        ("replayed", 5, 16): 5.1 / 0.9,
    }
    rows = _devices._efficiencies(times, 16)
    assert [(row.ratio, row.at_least) for row in rows] == [(0.5, 0.85), (pytest.approx(0.9), 0.85)]


@pytest.mark.parametrize(("poison", "what"), [("_u", "stencil"), ("_occupied", "device")])
def test_a_stale_value_or_an_idle_device_is_caught(cpu_ex, poison, what):
    kernel = _devices._register(cpu_ex)
    stencil = _devices._Stencil(cpu_ex, kernel, 2, 0.01)
    stencil.step_seconds("replayed", 2)
    cpu_ex.memset(stencil._u.shards[1][0, :1] if poison == "_u" else stencil._occupied[1], 0)
    with pytest.raises(WrongResultError, match=f"replayed {what}"):
        stencil.step_seconds("replayed", 20)
    cpu_ex.kernels.remove(kernel)


def test_worker_counts_double_and_end_at_the_most():
    assert [doublings(most) for most in (1, 2, 6, 8)] == [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8]]


def test_seats_count_among_workers_that_have_the_same_cores_whatever_their_nodes():
    rooms = ["a", "b", "a", "a", "b"]
    ex = SimpleNamespace(
        workers=[SimpleNamespace(index=at, node=at, device="cpu") for at in range(len(rooms))],
        call=lambda *_, on: SimpleNamespace(result=lambda: rooms[on]),
    )
    assert confine(ex) == [0, 0, 1, 2, 1]


def test_a_lone_worker_that_is_confined_has_one_core_and_one_blas_thread(cluster):
    def limits():
        import threadpoolctl

        return len(os.sched_getaffinity(0)), {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    with tr.Executor(1, device="cpu") as ex:
        confine(ex)
        assert ex.call(limits, on=0).result() == (1, {1})


@pytest.mark.parametrize("workers", [2, 3, 16])
def test_dask_gets_as_many_chunks_for_each_of_its_workers(monkeypatch, workers):
    client = SimpleNamespace(
        nthreads=lambda: dict.fromkeys(range(workers), 1),
        scatter=lambda parts, **_: [*map(importlib.import_module("dask").delayed, parts)],
    )
    monkeypatch.setattr("distributed.get_client", lambda: client)
    monkeypatch.setattr(_jobs_peers, "_computed", lambda array: array)
    assert _jobs_peers._persisted(np.zeros((48, 2))).chunks[0] == (48 // workers,) * workers
