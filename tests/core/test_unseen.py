"""Failures that nobody awaits take bounded room, and each is still reported exactly once."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorrelay as tr
from tensorrelay_workers.protocol.ids import IdSet
from tests.support.interpreter import interpreted


@pytest.fixture
def simulation():
    with interpreted(0, 2) as (ex, network):
        network.flakiness = 0
        yield ex, network
        assert ex.synchronize().result() is None


def fail(number, *_):
    raise ValueError(f"number {number}.")


def see(tokens):
    for token in tokens:
        with pytest.raises(tr.Error):
            token.result()


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.slow
def test_failures_that_nobody_awaits_do_not_pile_up(simulation, sharded):
    ex, network = simulation
    x, index = ex.shard(np.ones((2, 3))), ex.replicate(np.array([7]))

    def memory_after(count):
        for _ in range(count):
            tr.take(x, index, axis=1) if sharded else ex.call(fail, 0)
            network.run()
            network.trace.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = memory_after(50)
        assert memory_after(300) - before < 300 * 200  # A failure takes ten times that.
    finally:
        tracemalloc.stop()
    with pytest.raises(tr.OpError, match="349 more failed unseen"):
        ex.synchronize().result()


def test_the_earliest_failures_are_listed_though_they_come_last(simulation):
    ex, network = simulation
    ref, resolve = network.gate()
    for number in range(40):
        ex.call(fail, number, after=ref if number < 2 else ())
    network.run()
    resolve(None)
    with pytest.raises(
        tr.OpError, match=r"(?s)^ValueError: number 0\..*39 more failed unseen:\n- \S+ number 1\."
    ):
        ex.synchronize().result()


def test_later_failures_are_still_raised_once_the_first_have_been_seen(simulation):
    ex, network = simulation
    first = [ex.call(fail, number) for number in range(50)][:30]
    network.run()
    see(first)
    with pytest.raises(tr.OpError, match="19 more failed unseen"):
        ex.synchronize().result()


def test_a_late_failure_whose_token_is_held_is_raised_whole(simulation):
    ex, network = simulation
    tokens = [ex.call(fail, number) for number in range(50)]
    network.run()
    see(tokens[:-1])
    with pytest.raises(tr.OpError, match="number 49") as caught:
        ex.synchronize().result()
    assert "more failed" not in str(caught.value)
    assert isinstance(caught.value.__cause__, ValueError)


def test_any_number_of_failures_can_be_seen_through_what_they_poisoned(simulation):
    ex, network = simulation
    x, index = ex.shard(np.ones((2, 3))), ex.replicate(np.array([7]))
    poisoned = [tr.take(x, index, axis=1) for _ in range(40)]
    network.run()
    see(ex.read(tensor.shards[number % 2]) for number, tensor in enumerate(poisoned))


IDS = st.integers(-1100, 1100) | st.integers(-(1 << 62), 1 << 62)


@given(st.lists(IDS), st.lists(IDS), IDS)
def test_a_set_of_ids_behaves_as_a_set(added, removed, limit):
    ids = IdSet(added)
    for number in removed + added[::3]:
        ids.discard(number)
    expected = sorted({*added} - {*removed, *added[::3]})
    assert (list(ids), len(ids), bool(ids)) == (expected, len(expected), bool(expected))
    assert [number in ids for number in added] == [number in expected for number in added]
    assert list(ids.below(limit)) == [number for number in expected if number < limit]
