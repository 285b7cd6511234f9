import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import tensorrelay as tr
from tensorrelay.cli import _output, _search, main
from tensorrelay.jobs import Hits
from tests.jobs.reference import assert_exact, normal

pytestmark = pytest.mark.slow

CORPUS, QUERIES = normal(60, 8), normal(3, 8)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("corpus.npy", CORPUS)
    np.save("queries.npy", QUERIES)


def run(*arguments):
    return CliRunner().invoke(main, ["run", "search", *arguments], catch_exceptions=False)


def test_the_hits_go_to_exactly_the_name_given_and_a_summary_follows(cluster):
    out = "[bold]hits:1"
    result = run("corpus.npy", "queries.npy", "--top=99", "--metric=l2", "--device=cpu", "--out", out)
    assert result.exit_code == 0, result.output
    assert sorted(os.listdir()) == [out, "corpus.npy", "queries.npy"]
    with np.load(out) as saved:
        assert_exact(Hits(**saved), CORPUS, QUERIES, 99, "l2")
    assert "Loading: 60 of 60 rows" in result.stderr
    for words in ("top 60 by l2", "fewer than 99 rows", "queries/s", "compiled", "shared", out):
        assert words in result.stdout


def test_a_traced_job_says_where_the_time_went(cluster):
    for job in ("search", "corpus.npy", "queries.npy"), ("heat", "corpus.npy", "--steps", "4"):
        result = CliRunner().invoke(main, ["run", *job, "--device", "cpu", "--workers", "1", "--trace", "t"])
        assert result.exit_code == 0, result.output
        assert "The lines that took longest" in result.stderr
        with open("t") as file:
            assert any(event.get("cat") == "compute" for event in json.load(file)["traceEvents"])
    for name, cause in ("corpus.npy", "an input"), ("hits.npz", "the job's output"), ("no/t", "cannot be"):
        result = CliRunner().invoke(main, ["run", "search", "corpus.npy", "queries.npy", "--trace", name])
        assert (result.exit_code, f"--trace {name}: " in result.stderr, cause in result.stderr) == (1, 1, 1)


def test_with_no_files_it_searches_seeded_data_says_so_and_overwrites_nothing(cluster, monkeypatch):
    monkeypatch.setattr(_search, "_SEEDED_ROWS", 2000)
    result = run("--int8", "--device=cpu", "--workers=1")
    assert result.exit_code == 0, result.output
    assert "seeded" in result.stdout
    assert sorted(os.listdir()) == ["corpus.npy", "queries.npy"]


def test_a_worker_lost_after_the_last_answer_does_not_fail_the_job(cluster, monkeypatch):
    real_stats = tr.Executor.stats

    def stats_after_a_kill(ex):
        os.kill(ex.workers[0].pid, signal.SIGKILL)
        return real_stats(ex)

    monkeypatch.setattr(tr.Executor, "stats", stats_after_a_kill)
    result = run("corpus.npy", "queries.npy", "--device=cpu", "--workers=1")
    assert result.exit_code == 0, result.output
    with np.load("hits.npz") as saved:
        assert_exact(Hits(**saved), CORPUS, QUERIES, 10)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["corpus.npy"], "QUERIES is missing"),
        (["[red]no[/red].npy", "queries.npy"], "[red]no[/red].npy: No such file"),
        (["two\nlines", "queries.npy"], r"two\nlines: cannot be read"),
        (["corpus.npy", "narrow.npy"], "narrow.npy has vectors of 7 dimensions and corpus.npy of 8"),
        (["corpus.npy", "queries.npy", "--out=nowhere/hits.npz"], "cannot be written: No such file"),
        (["corpus.npy", "queries.npy", "--out=corpus.npy/hits.npz"], "cannot be written: Not a directory"),
        (["corpus.npy", "queries.npy", "--out=" + "x" * 300], "cannot be written: File name too long"),
        (["corpus.npy", "queries.npy", "--out=."], "not a file"),
        (["corpus.npy", "queries.npy", "--out=new/"], "needs the name of a file"),
        (["corpus.npy", "queries.npy", "--out=./queries.npy"], "is an input"),
        (["corpus.npy", "queries.npy", "--out=link"], "is an input"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_exit_before_any_worker_starts(arguments, cause, monkeypatch):
    monkeypatch.setattr(tr, "Executor", None)
    np.save("narrow.npy", QUERIES[:, :7])
    os.symlink("corpus.npy", "link")
    result = run(*arguments)
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert cause in line


def test_a_write_that_fails_leaves_the_old_hits_whole(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "hits.npz").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(tr.UsageError, match="No space left"):
        _output.write("hits.npz", Hits(np.zeros((1, 1), np.int64), np.zeros((1, 1), np.float32)))
    assert (tmp_path / "hits.npz").read_text() == "old"
    assert len(os.listdir()) == 3


def test_help_does_not_import_ray():
    command = [sys.executable, "-X", "importtime", "-m", "tensorrelay", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage: tensorrelay" in done.stdout
    assert "ray" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def running(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if alive(process)]


def test_ctrl_c_ends_a_search_in_seconds_and_leaves_no_process():
    np.save("large.npy", normal(400_000, 32))
    job = subprocess.Popen(
        [sys.executable, "-m", "tensorrelay", "run", "search", "large.npy", "large.npy", "--device=cpu"],
        env={name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell that runs the tests in the background has them ignore SIGINT, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with job:
        try:
            assert any(line.startswith("Loading: 400,000 of") for line in job.stderr)
            family = psutil.Process(job.pid).children(recursive=True)
            assert family
            os.killpg(job.pid, signal.SIGINT)  # As a terminal does.
            said = job.communicate(timeout=20)[1]
        finally:
            job.kill()
    assert job.returncode == 130
    assert said.endswith("Interrupted.\n")
    assert "Traceback" not in said
    deadline = time.monotonic() + 5
    while running(family) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(family)
    assert not os.path.exists("hits.npz")
