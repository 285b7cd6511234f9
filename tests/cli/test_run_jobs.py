import contextlib
import os
import resource
import tempfile

import numpy as np
import pytest
import scipy.io
from click.testing import CliRunner

import tensorrelay as tr
from tensorrelay import jobs
from tensorrelay.cli import _kmeans, _solve, main
from tensorrelay.jobs import _resume, _seeded
from tests.jobs.iterative import bits, diffused, simulated

DATA, MATRIX = _seeded.blobs(50, 3, 2, 0), _seeded.conduction(3, 0)
FILES = ["a.mtx", "data.npy"]


@pytest.fixture(autouse=True)
def files_and_simulated_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", DATA)
    scipy.io.mmwrite("a.mtx", MATRIX)

    @contextlib.contextmanager
    def executor(workers, **_):
        with monkeypatch.context() as patch:
            patch.setattr(tr, "Executor", real)
            with simulated(workers or 1) as (ex, _):
                yield ex

    real = tr.Executor
    monkeypatch.setattr(tr, "Executor", executor)


def run(line, status=0):
    result = CliRunner().invoke(main, ["run", *line.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_each_command_writes_what_its_function_returns_under_the_name_given():
    result = run("kmeans data.npy --clusters 3 --seed 4 --workers 2 --out k")
    with np.load("k") as saved:
        assert bits(tuple(saved.values())) == bits(jobs.kmeans(DATA, 3, seed=4, workers=2)[:3])
    assert "Clustering: " in result.stderr
    assert all(words in result.stdout for words in ("50 x 3 float32", "converged", "2 cpu", "Wrote       k"))
    assert "Residual" in run("solve a.mtx --out s").stdout
    assert bits(np.load("s")) == bits(jobs.solve(MATRIX).x)
    assert "Diffusing: 3 of 3 steps" in run("heat data.npy --steps 3 --rate 0.1 --out h").stderr
    assert bits(np.load("h")) == bits(diffused(DATA, 3, 0.1))


def test_seeded_data_is_named_as_such_and_writes_nothing(monkeypatch):
    monkeypatch.setattr(_kmeans, "_SEEDED_ROWS", 100)
    monkeypatch.setattr(_solve, "_SEEDED_SIDE", 3)
    for line in "kmeans", "solve", "heat --size 5 --steps 2":
        assert "seeded" in run(line).stdout
    assert sorted(os.listdir()) == FILES


def test_the_default_output_never_replaces_a_file():
    for steps, name in enumerate(["heat.npy", "heat-2.npy", "heat-3.npy"]):
        assert name in run(f"heat data.npy --steps {steps}").stdout
    assert bits(np.load("heat.npy")) == bits(DATA)


def test_each_job_picks_columns_of_a_table_by_name_or_number():
    with open("t.csv", "w") as file:
        file.write("kind,x,y,z\n" + "".join(f"row,{x},{x * x},1\n" for x in range(9)))
    table = np.array([[x, x * x, 1.0] for x in range(9)])
    for line in "kmeans t.csv --clusters 2", "heat t.csv", "solve a.mtx t.csv":
        assert "column 1 ('kind') holds text" in (said := run(line, 1).stderr)
        assert "--columns 2-4" in said
    run("kmeans t.csv --clusters 2 --columns y,2 --out k")
    assert bits(np.load("k")["centres"]) == bits(jobs.kmeans(table[:, [1, 0]], 2).centres)
    assert bits(jobs.kmeans("t.csv", 2, columns=["y", 2])) == bits(jobs.kmeans(table[:, [1, 0]], 2))
    run("heat t.csv --columns 2-4 --steps 2 --out h")
    assert bits(np.load("h")) == bits(jobs.heat("t.csv", columns="x,y,z", steps=2))
    assert bits(np.load("h")) == bits(diffused(table, 2))
    run("solve a.mtx t.csv --columns z --out s")
    np.savetxt("a.csv", MATRIX.toarray(), delimiter=",")
    assert bits(np.load("s")) == bits(jobs.solve("a.csv", "t.csv", columns=4).x) == bits(jobs.solve(MATRIX).x)


def test_header_and_decimal_settle_a_table_that_reads_two_ways():
    with open("t.csv", "w") as file:
        file.write("0;1;2\n" + "1.250;2;3\n" * 3)
    assert "--no-header" in run("heat t.csv", 1).stderr
    assert "--decimal" in run("heat t.csv --header", 1).stderr
    run("heat t.csv --header --decimal , --steps 0 --out h")
    assert np.load("h").tolist() == [[1250, 2, 3]] * 3
    assert jobs.heat("t.csv", header=False, decimal=".", steps=0).tolist() == [[0, 1, 2]] + [[1.25, 2, 3]] * 3


@pytest.mark.parametrize("flag", ["--out", "--trace"])
def test_a_disk_that_is_full_is_named_before_the_work(monkeypatch, flag):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    (message,) = run(f"heat --size 3 {flag} h", 1).stderr.splitlines()
    assert f"{flag} h: cannot be written: the disk is full" in message


def test_a_write_that_runs_out_of_room_gives_the_systems_reason_and_leaves_nothing():
    np.save("data.npy", np.zeros((200, 200)))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        said = run("heat data.npy --steps 0", 1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "heat.npy: cannot be written: File too large" in said
    assert sorted(os.listdir()) == FILES


def test_a_solve_that_does_not_converge_says_so_and_fails():
    result = run("solve a.mtx --max-iterations 1", 1)
    assert "did not converge" in result.stderr
    residual = np.linalg.norm(1 - MATRIX @ np.load("solution.npy")) / 3
    assert f"Residual    {residual:.3g}" in result.stdout


def test_after_ctrl_c_nothing_is_written_and_the_same_command_resumes(monkeypatch):
    line, reached = "heat data.npy --steps 30 --checkpoint saves", _resume.Run.reached

    def interrupted(run, step, *rest):
        reached(run, step, *rest)
        if step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_resume, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(_resume, "WORK_PER_SAVE", 0)
        patch.setattr(_resume.Run, "reached", interrupted)
        assert "Interrupted." in run(line, 130).stderr
    assert sorted(os.listdir()) == [*FILES, "saves"]
    assert "from step 2\n" in run(line).stdout
    assert bits(np.load("heat.npy")) == bits(diffused(DATA, 30))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("kmeans data.npy", "--clusters is missing"),
        ("kmeans a.npy --clusters 2", "a.npy"),
        ("kmeans data.npy --clusters 2 --out ./data.npy", "is an input"),
        ("solve a.mtx --out a.mtx", "is an input"),
        ("solve data.npy", "not square"),
        ("heat data.npy --columns 1-3", "is not a text table"),
        ("heat data.npy --size 4", "--size is for the seeded grid"),
        ("heat data.npy --out missing/heat.npy", "cannot be written"),
        ("heat data.npy --checkpoint a.mtx", "a.mtx"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(line, words):
    (message,) = run(line, 1).stderr.removeprefix("Starting workers\n").splitlines()
    assert words in message
    assert sorted(os.listdir()) == FILES
