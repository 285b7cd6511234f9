import itertools
import os
import signal

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay.jobs import SearchIndex, _index, _shard, _vectors
from tests.jobs.reference import assert_exact, normal
from tests.support.interpreter import interpreted

pytestmark = pytest.mark.slow

# Each shard is three pieces, so a kill can fall between two of them.
CORPUS, QUERIES = normal(40_000, 256), normal(12, 256)


@pytest.fixture(scope="module")
def mortal(cluster):
    with tr.Executor(2, device="cpu") as ex:
        yield ex


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "corpus.npy", CORPUS)
    return tmp_path / "corpus.npy"


def kill(ex, worker):
    ex.call(os.getpid, on=worker).result()  # A replacement has no pid until it has started.
    os.kill(ex.workers[worker].pid, signal.SIGKILL)


def killing_once(ex, stage, workers):
    """A progress callback that kills `workers` when `stage` is partly done."""
    waiting = list(workers)

    def progress(now, done, total):
        while waiting and now == stage and 0 < done < total:
            kill(ex, waiting.pop())

    return progress


def test_a_worker_lost_during_the_load_is_loaded_again(mortal, path, caplog):
    with SearchIndex(mortal, path, metric="l2", progress=killing_once(mortal, "load", [1])) as index:
        assert_exact(index.search(QUERIES), CORPUS, QUERIES, 10, "l2")
    assert caplog.text.count("Worker 1 was lost") == 1
    mortal.synchronize().result()


def test_a_search_that_loses_every_worker_gives_the_same_answer(mortal, caplog, monkeypatch):
    monkeypatch.setitem(_shard.TILINGS, "cpu", _shard.Tiling(queries=2, scores=1 << 20))
    with SearchIndex(mortal, CORPUS, progress=killing_once(mortal, "search", [0, 1])) as index:
        assert_exact(index.search(QUERIES), CORPUS, QUERIES, 10)
    assert caplog.text.count("rows again") == 2
    mortal.synchronize().result()


def test_a_shard_is_never_reloaded_from_a_file_that_changed(mortal, path):
    with SearchIndex(mortal, path) as index:
        np.save(path, CORPUS[::-1])
        kill(mortal, 0)
        with pytest.raises(tr.UsageError, match="has changed"):
            index.search(QUERIES)
    mortal.synchronize().result()


def test_a_shard_is_never_reloaded_from_an_array_that_changed():
    corpus = normal(20, 4)
    with interpreted(0, 2) as (ex, network), SearchIndex(ex, corpus) as index:
        corpus[3] += 1
        network.crash(network.workers[0], "killed")
        with pytest.raises(tr.UsageError, match="the array has changed"):
            index.search(corpus[0])
        ex.synchronize().result()


def test_a_worker_that_keeps_dying_ends_the_job(mortal, path, monkeypatch):
    monkeypatch.setattr(_index, "MAX_RELOADS", 1)
    real_load = _shard.ShardedCorpus.load

    def doomed_load(*args):
        kill(mortal, 1)
        return real_load(*args)

    monkeypatch.setattr(_shard.ShardedCorpus, "load", doomed_load)
    with pytest.raises(tr.WorkerLostError, match="gave up on worker 1"):
        SearchIndex(mortal, path)
    mortal.synchronize().result()


def test_a_death_at_any_moment_reloads_only_that_workers_rows(monkeypatch, caplog):
    monkeypatch.setattr(_vectors, "PIECE_ELEMENTS", 64)
    monkeypatch.setitem(_shard.TILINGS, "cpu", _shard.Tiling(queries=2, scores=1 << 20))
    corpus, queries = normal(70, 4), normal(6, 4)
    for moment in itertools.count():
        caplog.clear()
        with interpreted(0, 3) as (ex, network):
            network.flakiness, victim = 0, network.workers[moment % 3]
            steps, step = itertools.count(-11 * moment), network.step

            def dying(network=network, victim=victim, steps=steps, step=step):
                if next(steps) == 0:
                    network.crash(victim, "killed")
                return step()

            network.step = dying
            with SearchIndex(ex, corpus, metric="l2") as index:
                assert_exact(index.search(queries), corpus, queries, 10, "l2")
            if victim.alive:
                break
            assert caplog.text.count("rows again") == caplog.text.count(f"Worker {moment % 3} was lost") <= 1
    assert moment > 5


def test_the_death_of_a_worker_that_has_no_rows_leaves_no_failure_behind():
    corpus, queries = normal(2, 4), normal(3, 4)
    with interpreted(0, 3) as (ex, network), SearchIndex(ex, corpus, metric="l2") as index:
        network.crash(network.workers[2], "killed")
        assert_exact(index.search(queries), corpus, queries, 10, "l2")
        ex.synchronize().result()
