import itertools
import os
import random
import signal

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay.jobs import _resume, _seeded, heat
from tensorrelay.jobs._resume import Run
from tests.jobs.iterative import answer, bits, clustering, diffused, plate, simulated, system

DATA, GRID, MATRIX = _seeded.blobs(200, 3, 4, 0), _seeded.plate(9, 0), _seeded.conduction(4, 0)
JOBS = {
    "kmeans": lambda: clustering(DATA, 6, max_iterations=5),
    "solve": lambda: system(MATRIX, DATA[:16, 0], 0.01),
    "heat": lambda: plate(GRID, 11),
}
SEEDS = range(30 if os.environ.get("TENSORRELAY_TEST_FULL") else 1)


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(_resume, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(_resume, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(_resume, "ROUND_SECONDS", 0)


def stop_past(step):
    def progress(stage, done, total):
        if done > step:
            raise KeyboardInterrupt

    return progress


def crash_at(network, moments):
    """Kills a worker at each of these counts of the network's events. Gives the counter."""
    events, step = itertools.count(), network.step

    def deadly():
        if next(events) in moments:
            network.crash(network.random.choice([each for each in network.workers if each.alive]), "killed")
        return step()

    network.step = deadly
    return events


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_loses_workers_at_any_moment_ends_with_the_same_bits(tmp_path, caplog, name, seed):
    with simulated(3, seed) as (ex, network):
        events = crash_at(network, ())
        expected, length = Run(ex, JOBS[name]()).finish(), next(events)
    with simulated(3, seed) as (ex, network):
        crash_at(network, random.Random(seed).sample(range(length), 2))
        assert bits(Run(ex, JOBS[name](), tmp_path).finish()) == bits(expected)
    assert "Going back to the last checkpoint" in caplog.text


@pytest.mark.parametrize("name", JOBS)
def test_a_new_process_goes_on_from_the_checkpoint(tmp_path, name):
    with pytest.raises(KeyboardInterrupt):
        answer(JOBS[name](), 1, tmp_path, stop_past(1))
    seen = []
    found = answer(JOBS[name](), 1, tmp_path, lambda stage, done, total: seen.append(done))
    assert bits(found) == bits(answer(JOBS[name](), 1))
    assert min(seen) > 1


def test_a_finished_job_can_be_taken_further_on_other_workers(tmp_path):
    answer(plate(GRID, 2), 2, tmp_path)
    assert bits(answer(plate(GRID, 4), 3, tmp_path)) == bits(diffused(GRID, 4))
    assert not answer(system(MATRIX, DATA[:16, 0], 0.01, 3), 1, tmp_path / "cg").converged
    assert bits(answer(JOBS["solve"](), 1, tmp_path / "cg")) == bits(answer(JOBS["solve"](), 1))


def test_a_checkpoint_of_anything_else_is_refused_and_kept(tmp_path):
    path, ours, theirs = tmp_path / "grid.npy", tmp_path / "ours", tmp_path / "theirs"
    np.save(path, GRID)
    with simulated(1) as (ex, _):
        ex.save(theirs, {"weights": ex.ones(3)}).result()
        Run(ex, plate(path, 2), ours).finish()
        before = sorted(tmp_path.rglob("*"))

        def refused(job, folder, words):
            with pytest.raises(tr.UsageError, match=words):
                Run(ex, job, folder).finish()

        refused(plate(path, 1), ours, "past the 1 asked for")
        refused(plate(path, 2, 0.1), ours, "other input or settings")
        refused(JOBS["kmeans"](), ours, "of another job")
        refused(plate(path, 2), theirs, "of another job")
        np.save(path, GRID.T.copy())
        refused(plate(path, 2), ours, "other input or settings")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:-1]])
def test_a_damaged_checkpoint_is_refused_in_one_line_with_the_remedy(tmp_path, damage):
    with simulated(2) as (ex, _):
        Run(ex, plate(GRID, 0), tmp_path).finish()
        for shard in tmp_path.glob("*.safetensors"):
            shard.write_bytes(damage(shard.read_bytes()))
        with pytest.raises(tr.UsageError, match=r"\A.*from: tensor.*truncated or altered.*or empty it\Z"):
            Run(ex, plate(GRID, 1), tmp_path).finish()


def test_every_input_and_setting_is_part_of_a_jobs_identity():
    jobs = [clustering(DATA, 2), clustering(DATA + 1, 2), clustering(DATA, 3), clustering(DATA, 2, DATA[:2])]
    jobs += [clustering(DATA, 2, seed=1), clustering(DATA, 2, tol=0), clustering(DATA.reshape(-1, 2), 2)]
    jobs += [system(MATRIX), system(2 * MATRIX), system(MATRIX, np.arange(16)), system(MATRIX, tol=0.1)]
    assert len({repr(job.identity()) for job in jobs}) == len(jobs)


def test_only_losses_without_progress_end_a_job(tmp_path, monkeypatch):
    with simulated(2) as (ex, network):
        deadly = {0, 2, 6, 8, 11}

        def kill(stage, done, total):
            if done in deadly and done < total:
                deadly.remove(done)
                network.crash(network.workers[-1], "killed")

        assert bits(Run(ex, plate(GRID, 11), tmp_path / "a", kill).finish()) == bits(diffused(GRID, 11))
        assert deadly == {11}
        for folder, words in (tmp_path / "b", "gave up after 3 retries"), (None, "--checkpoint DIR"):
            with pytest.raises(tr.WorkerLostError, match=words):
                Run(
                    ex, plate(GRID, 11), folder, lambda *_: network.crash(network.workers[-1], "killed")
                ).finish()


@pytest.mark.slow
def test_a_job_survives_a_real_kill(cluster, tmp_path, monkeypatch, caplog):
    made, executor = [], tr.Executor
    monkeypatch.setattr(tr, "Executor", lambda *a, **k: made.append(executor(*a, **k)) or made[0])

    def kill(stage, done, total):
        if done == 6 and made:
            os.kill(made.pop().workers[1].pid, signal.SIGKILL)

    found = heat(GRID, steps=11, checkpoint=tmp_path, workers=2, device="cpu", progress=kill)
    assert bits(found) == bits(diffused(GRID, 11))
    assert "Going back" in caplog.text
