import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from tensorrelay.bench import _gpu, _gpu_ops, _gpu_systems, _kernels, _search
from tensorrelay.bench._measure import Row, faster, interleaved, within
from tensorrelay.cli import main
from tests.support.sandbox import ROOT

pytestmark = pytest.mark.slow

SMALL = {
    "dispatch": ["--ops=1000", "--memory-ops=1000"],
    "sharding": ["--workers=4", "--steps=1"],
    "kernels": ["--mib=1"],
    "fusion": ["--mib=1", "--expressions=20"],
    "search": ["--rows=2000", "--dim=32", "--queries=20", "--workers=2"],
    "jobs": ["--megabytes=1"],
    "loops": ["--side=9", "--steps=40", "--layers=1", "--tokens=2", "--workers=2"],
    "programs": ["--only=nbody", "--megabytes=1", f"--examples={ROOT}/examples"],
    "load": ["--megabytes=1"],
    "latency": ["--megabytes=8"],
    "gpu": ["--side=128", "--steps=20"],
}


def bench(name, *options):
    arguments = [
        "bench",
        name,
        *SMALL[name],
        "--repeats=1",
        *["--device=cpu"] * (name not in ("sharding", "loops", "programs", "load")),
        *options,
    ]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("dispatch", [100, 5, 4, 4, 6, 6]),
        ("sharding", [1.3, 1.3, 2, 1024]),
        ("loops", [10, 10, 10, 10, 3, 1]),
        ("programs", [0.8, 2, 3, 1.25, 1.25]),
        ("load", [1, 50, 1, 50]),
        ("kernels", [4, 1.5]),
        ("search", [1.0, 1.2, 1.25, 0.5]),
        ("latency", [50, 50, 50]),
    ],
)
def test_a_benchmark_judges_each_of_its_targets_in_json(cluster, name, targets):
    if name == "search":
        pytest.importorskip("faiss")
    result = bench(name, "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert (report["benchmark"], report["settings"]["device"]) == (name, "cpu")
    assert [row["at_least"] or row["at_most"] for row in report["rows"] if row["met"] is not None] == targets


def test_the_fusion_benchmark_judges_all_four_works_against_each_peer(cluster):
    rows = json.loads(bench("fusion", "--json").stdout)["rows"]
    targets = [(row["peer"], row["at_least"]) for row in rows if "threads" not in row["work"]]
    pair = [("NumPy", 2), ("numexpr", 1)]
    assert targets == [("Ray call with a token", 50), *pair * 3, ("NumPy", 2), ("NumPy", 3)]


def test_the_gpu_benchmark_checks_every_op_and_program_and_says_which_peers_it_lacks(cluster, monkeypatch):
    monkeypatch.setattr(_gpu, "_SAMPLE_SECONDS", 0)
    report = json.loads(bench("gpu", "--json").stdout)
    works = [row["work"] for row in report["rows"]]
    assert {op.name for op in _gpu_ops.table(128)} <= set(works)
    for part in "plain loop", "Upload", "Download", "search", "k-means", "between two workers":
        assert any(part in work for work in works)
    assert len(report["notes"]) == len({"PyTorch", "JAX"} - {*report["settings"]["peers"]})
    monkeypatch.setattr(_gpu_systems.Ours, "softmax", lambda _, x: x * 0)
    result = bench("gpu", "--only=softmax")
    assert (result.exit_code, "Tensorrelay's Softmax of rows gave a wrong result" in result.output) == (
        1,
        True,
    )


def test_the_jobs_benchmark_judges_each_job_against_its_peers_and_a_tenth_of_itself(cluster):
    environment = dict(os.environ)
    rows = json.loads(bench("jobs", "--json").stdout)["rows"]
    targets = [
        (row["peer"], round(row["at_least"] or row["at_most"])) for row in rows if row["met"] is not None
    ]
    growth = [("A tenth of the size", 10)] * 2
    dense = [("Dask", 3), ("NumPy", 1), *growth]
    assert targets == [*dense, *dense, ("SciPy cg", 1), *growth, *[("Not traced", 1)] * 4, ("SciPy", 1)]
    assert os.environ == environment


def test_the_table_shows_each_ratio_beside_its_target(cluster):
    (line,) = (line for line in bench("kernels").stdout.splitlines() if "Plain copy" in line)
    assert "x the time" in line
    assert line.split()[-3:] in (["<=", "1.5x", "yes"], ["<=", "1.5x", "NO"])


def test_a_wrong_result_fails_the_benchmark(cluster, monkeypatch):
    pytest.importorskip("faiss")
    truth = _search.best_rows
    monkeypatch.setattr(_search, "best_rows", lambda *inputs: truth(*inputs)[:, ::-1])
    result = bench("search")
    assert result.exit_code == 1
    assert "wrong result" in result.stderr


def test_the_gpu_rows_check_and_judge_their_work_with_numpy_in_place_of_cupy(cpu_ex):
    cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None))
    cupy = SimpleNamespace(asarray=np.array, asnumpy=np.array, copyto=np.copyto, matmul=np.matmul, cuda=cuda)
    rows = _kernels._gpu_bandwidth(cpu_ex, cupy, 1, 1), _kernels._gpu_matmul(cpu_ex, cupy, 32, 1)
    assert [(row.at_least, row.ratio > 0) for row in rows] == [(0.9, True), (0.95, True)]


def test_contenders_take_turns_and_the_warm_up_is_left_out():
    order, times = [], {"a": [99, 1, 2, 9], "b": [99, 5, 5, 4]}
    contenders = {name: lambda name=name: order.append(name) or times[name].pop(0) for name in times}
    assert interleaved(contenders, 3) == {"a": 2, "b": 5}
    assert "".join(order) == "abbaabba"


def test_a_target_is_met_only_from_its_own_side():
    assert [faster("", "ms", 1, "", theirs, 4).met for theirs in (3.9, 4)] == [False, True]
    assert [within("", "ms", ours, "", 2, 1.5).met for ours in (3, 3.1)] == [True, False]
    assert [Row("", value, "ms", at_most=50).met for value in (50, 51)] == [True, False]
    assert Row("", 1, "").met is None
