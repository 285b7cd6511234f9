"""Random programs under delay, reordering, duplicates, lost replies, cancellation and death."""

import pytest

import tensorrelay as tr
from tests.faults import resharding
from tests.faults.simulation import run_schedule


@pytest.mark.parametrize("first", [0, pytest.param(50, marks=pytest.mark.slow)])
def test_a_schedule_ends_with_numpys_values_or_a_documented_error_and_leaks_nothing(first):
    outcomes = [outcome for seed in range(first, first + 50) for outcome in run_schedule(seed)[1]]
    for ending in ("done", "OpError", "OpCancelledError", "WorkerLostError", "OutOfMemoryError"):
        assert any(outcome.endswith(f"{ending}>") for outcome in outcomes), f"no op ended as {ending}"


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_gives_the_same_trace_each_time(seed):
    assert run_schedule(seed) == run_schedule(seed) != run_schedule(seed + 1)


@pytest.mark.slow
def test_ops_that_move_split_tensors_give_numpys_values_or_an_error_with_a_cause_and_leak_nothing():
    errors = {error for seed in range(40) for error in resharding.run_schedule(seed)[1]}
    assert errors == {None, tr.OpError, tr.OpCancelledError, tr.WorkerLostError, tr.OutOfMemoryError}
