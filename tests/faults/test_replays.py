"""Random programs that lean on replays, under delay, duplicates, cancellation and death."""

import pytest

from tensorrelay_workers.runtime import replay, scheduler
from tests.faults.simulation import run_schedule
from tests.support.interpreter import interpreted


@pytest.mark.slow
def test_a_replay_runs_whole_iterations_on_every_worker_or_fails_as_one_op():
    outcomes = [outcome for seed in range(60) for outcome in run_schedule(seed, 5, "replay")[1]]
    for ending in ("done", "OpError", "OpCancelledError", "WorkerLostError", "OutOfMemoryError"):
        assert any("replay at" in each and each.endswith(f"{ending}>") for each in outcomes), ending


def count_until_three(watcher):
    with interpreted(seed=watcher, workers=5) as (ex, _):
        counts = [ex.zeros((), dtype="int32", on=worker) for worker in range(5)]
        with ex.capture() as graph:
            for count in counts:
                count += 1
            enough = counts[watcher] >= 3
        assert graph.replay(times=9, until=enough).result() == 3
        assert [int(count) for count in counts] == [3] * 5


@pytest.mark.parametrize("watcher", range(5))
def test_until_on_any_worker_of_the_tree_stops_all_after_the_same_iteration(watcher):
    count_until_three(watcher)


def test_a_slow_replay_that_is_woken_twice_still_lets_other_ops_pass():
    limits = {replay: {"SLOW_SECONDS": -1, "INTERVAL_SECONDS": 1e9}, scheduler: {"RUN_SECONDS": 0}}
    with interpreted(limits=limits) as (ex, network):
        x, engine = ex.zeros(3), network.workers[0].worker.engine
        with ex.capture() as graph:
            ex.memset(x, 1)
        token = graph.replay(times=300)
        while engine.running is None:
            assert network.step()
        engine.wake(engine.running)  # As early message from a peer does.
        ex.read(ex.zeros(1)).result()
        assert engine._under_way
        assert token.result() == 300
