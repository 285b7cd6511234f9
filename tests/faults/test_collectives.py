"""Collectives on up to eight simulated workers: values, traffic, agreement, and random faults."""

import itertools
from collections import Counter

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._passes.reshard import builder
from tensorrelay_workers.protocol import messages, payload
from tensorrelay_workers.protocol.host import Unreachable
from tensorrelay_workers.protocol.messages import Message
from tensorrelay_workers.runtime import patterns, schedule
from tests.faults.simulation import run_schedule, simulated

TREE = {}
RING = {builder: {"SMALL_BYTES": 0}, patterns: {"CHUNK_BYTES": 256}}
both = pytest.mark.parametrize("limits", [TREE, RING], ids=["tree", "ring"])


def spread(ex, arrays):
    return [ex.create_dn_tensor(array, on=on) for on, array in enumerate(arrays)]


def values(ex, network, tensors):
    tokens = [ex.read(tensor) for tensor in tensors]
    network.run()
    return [token.result(0) for token in tokens]


def watch_messages(network):
    """A list that gains the sender and the decoded message of each send."""
    sent = []
    network.flakiness = 0
    network.on_message = lambda sender, _, message: sent.append((sender, messages.decode(Message, message)))
    return sent


@pytest.mark.slow
def test_a_schedule_of_collectives_ends_with_numpys_values_or_one_error_and_leaks_nothing():
    outcomes = [each for seed in range(60) for each in run_schedule(seed, 5, "collective")[1]]
    for ending in ("done", "OpError", "OpCancelledError", "WorkerLostError", "OutOfMemoryError"):
        assert any(" all_reduce " in each and each.endswith(f"{ending}>") for each in outcomes), ending


@both
@pytest.mark.parametrize("workers", [3, 8])
def test_traffic_is_bounded_by_the_tensor_and_none_passes_the_driver(workers, limits):
    host = np.arange(workers * 512, dtype=np.int32).reshape(workers * 8, 64)
    pieces = np.split(host, workers)
    with simulated(1, workers, limits=limits) as (ex, network):
        x, y = (spread(ex, [host + on for on in range(workers)]) for _ in range(2))
        small = spread(ex, pieces)
        network.run()
        sent, by_driver = watch_messages(network), []
        network.on_batch = network.on_report = lambda _, message: by_driver.append(message)
        for call in (
            lambda: ex.all_to_all(y, x),
            lambda: ex.reduce_scatter(small, y),
            lambda: ex.all_gather(y, small),
            lambda: ex.broadcast(x, workers - 1),
            lambda: ex.all_reduce(x),
        ):
            token = call()
            network.run()
            assert token.result(0) is None
            traffic = Counter()
            for sender, message in sent:
                traffic[sender] += sum(map(len, message.payloads))
            assert 0 < max(traffic.values()) <= (2 if limits is RING else 3) * host.nbytes
            for message in by_driver:
                data, attachments = message if isinstance(message, tuple) else (message, [])
                assert len(data) < host.nbytes // 4
                assert all(each.actor in network.workers for each in attachments)
            del sent[:], by_driver[:]
        np.testing.assert_array_equal(values(ex, network, x), [(host + workers - 1) * workers] * workers)
        totals = np.concatenate([sum(pieces) + workers * on for on in range(workers)])
        np.testing.assert_array_equal(values(ex, network, y), [totals] * workers)


def test_two_workers_send_one_small_message_each_and_hear_of_each_other_once():
    with simulated(0, 2) as (ex, network):
        sent, x = watch_messages(network), spread(ex, [np.int32([1, 2]), np.int32([3, 4])])
        ex.all_reduce(x)
        network.run()
        ex.all_to_all(x, x)
        assert not any(queue.controls for queue in ex._stream.client.pool.queues)
        np.testing.assert_array_equal(values(ex, network, x), [[4, 4], [6, 6]])
        assert Counter(sender for sender, _ in sent) == dict.fromkeys(network.workers, 2)


def test_a_large_tensor_does_not_pile_up_at_a_worker_that_is_late_or_slow():
    with simulated(0, 3, limits=RING | {payload: {"INLINE_BYTES": 0}}) as (ex, network):
        x, (closed, resolve) = spread(ex, [np.full(4096, on, np.int32) for on in range(3)]), network.gate()
        network.flakiness = 0
        ex.memset(x[2], 7, after=[closed])
        network.run()
        token, most = ex.broadcast(x, 1), 0
        network.run()
        assert not network.stored
        resolve(None)
        while network.step():
            most = max(
                most,
                *(len(box) for each in network.workers for box in [(), *each.worker.mailbox._boxes.values()]),
            )
        assert token.result(0) is None
        assert 0 < most <= 2 * schedule.WINDOW
        np.testing.assert_array_equal(values(ex, network, x), np.ones((3, 4096)))


@both
def test_floats_are_combined_in_one_order_whatever_the_timing(limits):
    hosts = np.random.default_rng(0).standard_normal((5, 300), np.float32)
    results = set()
    for seed in range(4):
        with simulated(seed, 5, limits=limits) as (ex, network):
            x = spread(ex, hosts)
            ex.all_reduce(x)
            results |= {each.tobytes() for each in values(ex, network, x)}
    (bits,) = results
    np.testing.assert_allclose(np.frombuffer(bits, np.float32), hosts.sum(0), atol=1e-5)


@both
def test_all_parts_raise_the_earliest_failure_and_leave_the_old_values(limits):
    for seed, (first, second) in enumerate(itertools.permutations(range(3), 2)):
        with simulated(seed, 3, limits=limits) as (ex, network):
            x, (late, fail_late), (soon, fail_soon) = (
                spread(ex, np.ones((3, 8), np.int32)),
                *(network.gate() for _ in range(2)),
            )
            ex.memset(x[first], 5, after=[late])
            ex.memset(x[second], 5, after=[soon])
            tokens = [ex.all_reduce(x), *(each.token for each in x)]
            fail_soon(KeyError("second"))
            network.run()
            fail_late(KeyError("first"))
            network.run()
            for token in tokens:
                with pytest.raises(tr.OpError, match="first"):
                    token.result(0)
            for each in x:
                ex.recover(each)
            np.testing.assert_array_equal(values(ex, network, x), np.ones((3, 8)))


@pytest.mark.parametrize("seen", [False, True])
def test_temporaries_count_against_the_limit_and_a_lack_of_memory_is_one_failure(seen):
    with simulated(0, 3, memory_limit=1500) as (ex, network):
        x = spread(ex, np.ones((3, 256), np.int32))
        ex.all_reduce(x)
        network.run()
        if seen:
            with pytest.raises(tr.OutOfMemoryError, match="limit is 1,500"):
                x[1].token.result(0)
        barrier = ex.synchronize()
        network.run()
        assert barrier.done()
        assert barrier._failure is None if seen else barrier._failure.others == ()
        assert [process.backend.used for process in network.workers] == [1024] * 3


def test_a_ring_needs_room_for_one_chunk_only():
    with simulated(0, 3, memory_limit=4096 + 256, limits=RING) as (ex, network):
        x = spread(ex, np.ones((3, 1024), np.int32))
        ex.all_reduce(x)
        np.testing.assert_array_equal(values(ex, network, x), np.full((3, 1024), 3))


def test_cancelling_a_part_that_has_started_stops_a_collective_that_has_not():
    with simulated(0, 3) as (ex, network):
        x, (closed, _) = spread(ex, np.ones((3, 8), np.int32)), network.gate()
        token = ex.all_reduce(x, after=[closed])
        network.run()
        assert x[2].token.cancel()
        network.run()
        for each in (token, *(tensor.token for tensor in x)):
            with pytest.raises(tr.OpCancelledError):
                each.result(0)


def test_a_channel_that_stays_down_fails_the_collective_and_no_worker():
    with simulated(0, 2) as (ex, network):
        x, cut = spread(ex, np.ones((2, 8), np.int32)), network.workers[0]
        cut.send = lambda _, __, then: cut.post(lambda: then(None, Unreachable("no route")))
        token = ex.all_reduce(x)
        network.run()
        with pytest.raises(tr.OpError, match=r"worker 0 cannot reach worker 1.*no route"):
            token.result(0)
        assert not any(queue.lost for queue in ex._stream.client.pool.queues)
        assert not ex._stream.table.unsettled


def test_a_worker_that_dies_after_its_part_with_its_message_unsent_strands_nobody():
    with simulated(0, 2) as (ex, network):
        x, victim = spread(ex, np.ones((2, 8), np.int32)), network.workers[0]
        victim.send = lambda *_: None
        token = ex.all_reduce(x)
        network.run()
        assert x[0].token.result(0) is None
        network.crash(victim, "killed")
        network.run()
        for each in (token, x[1].token):
            with pytest.raises(tr.WorkerLostError, match="killed"):
                each.result(0)
