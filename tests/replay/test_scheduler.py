"""Replays that share workers."""

from collections import Counter

import numpy as np
import pytest

from tensorrelay_workers.runtime.meeting import VOTE_SECONDS
from tensorrelay_workers.runtime.scheduler import PATIENCE, RUN_SECONDS, TIME_SLICE_SECONDS, Scheduler

SHIFTS = 1000


def shares(replays, shift):
    scheduler = Scheduler(lambda: (shift + 0.5) * TIME_SLICE_SECONDS)
    scheduler.replays.update(replays)
    return {each: scheduler.share(each) for each in replays}


def first(replays, shift):
    (patient,) = (each for each, share in shares(replays, shift).items() if share.patience)
    return patient


def test_a_replay_on_its_own_always_has_the_worker():
    assert all(shares([7], shift)[7][:2] == (RUN_SECONDS, PATIENCE) for shift in range(SHIFTS))


def test_a_replay_on_the_devices_lets_its_worker_vote_in_time_for_another_collective():
    scheduler = Scheduler(lambda: 0)
    scheduler.ranks.update([7, 8])
    assert 2 * scheduler.share(7).on_device < VOTE_SECONDS


def test_the_first_of_all_is_the_first_on_each_of_its_workers():
    for shift in range(SHIFTS):
        best = first(range(1, 6), shift)
        assert all(first({best, other}, shift) == best for other in range(1, 6))


@pytest.mark.parametrize("replays", [(1, 2), (1, 2, 3), (5, 900, 70_000), range(8, 72, 8)], ids=str)
def test_each_gets_its_part_of_the_shifts(replays):
    counts = Counter(first(replays, shift) for shift in range(10**7, 10**7 + SHIFTS))
    assert [counts[each] for each in replays] == pytest.approx(
        [SHIFTS / len(replays)] * len(replays), rel=0.25
    )


@pytest.mark.parametrize("count", [2, 3, 50])
def test_the_others_are_done_before_the_first_is_given_up_on(count):
    assert sum(share.seconds for share in shares(range(count), 0).values() if not share.patience) < PATIENCE


def rally(ex):
    here, there = (ex.zeros(16, dtype="int64", on=worker) for worker in range(2))
    with ex.capture() as graph:
        here += 1
        ex.memcpy(there, here)
        there += 1
        ex.memcpy(here, there)
    return graph, here, there


def test_many_at_once_all_finish(cpu_ex):
    # Out of step, each hop would wait out all of their patience, and this would take an hour.
    iterations, rallies = 20_000, [rally(cpu_ex) for _ in range(8)]
    tokens = [graph.replay(times=iterations) for graph, *_ in rallies]
    assert [token.result() for token in tokens] == [iterations] * len(rallies)
    np.testing.assert_array_equal([np.asarray(here) for _, here, _ in rallies], 2 * iterations)
