"""Copies and `after=` between workers, which do not pass the driver."""

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._client import credits
from tensorrelay._ops import transfer
from tests.faults.simulation import simulated


def forbid_calls(forbidden):
    """On a worker."""
    from tensorrelay_workers.comm.calls import CallChannels

    if forbidden:
        CallChannels.allowed, CallChannels.send = CallChannels.send, None
    else:
        CallChannels.send = CallChannels.allowed


def test_neighbours_make_no_ray_call(ex):
    for on in range(2):
        ex.call(forbid_calls, True, on=on).result()
    try:
        for size in (0, 5, 50_000, 200_000, 900_000):
            host = np.arange(2 * size, dtype=np.int32).reshape(2, size)
            x = ex.create_dn_tensor(host)
            y, z = x.to(1), ex.create_dn_tensor(shape=(size, 2), dtype="int32", on=1, after=[x.token])
            ex.memcpy(z.T, x[::-1])
            ex.all_reduce([x, y])
            np.testing.assert_array_equal(ex.read(x).result(60), 2 * host)
            np.testing.assert_array_equal(ex.read(z).result(60), host[::-1].T)
    finally:
        for on in range(2):
            ex.call(forbid_calls, False, on=on).result()


def test_a_long_stream_of_kernels_and_copies_keeps_its_order(cpu_ex):
    ex, source = cpu_ex, "void mix(const unsigned *x, unsigned *y, int by) { *y = *y * 3 + *x + by; }"
    kernel = ex.kernels.register("mix", 1, tr.KernelPrecision.U32, tr.KernelTarget.CPU, 2, [], source)
    own, seen = ([ex.create_dn_tensor(np.uint32([on]), on=on) for on in range(2)] for _ in range(2))
    expected = np.uint32([0, 1])
    for step in range(1500):
        for on in range(2):
            ex.memcpy(seen[1 - on], own[on])
        for on in range(2):
            ex.launch(kernel, seen[on], own[on], step % 3)
        expected = expected * 3 + expected[::-1] + step % 3
    ex.kernels.remove(kernel)
    assert [ex.read(each).result(60)[0] for each in own] == expected.tolist()
    with pytest.raises(tr.UsageError, match="removed"):
        ex.launch(kernel, seen[0], own[0], 0)


@pytest.mark.parametrize("inline", [0, 1 << 18])
def test_a_chain_of_edges_runs_to_its_end_while_the_driver_hears_nothing(inline):
    with simulated(0, 2, limits={transfer: {"INLINE_BYTES": inline}}) as (ex, network):
        network.flakiness, (closed, resolve) = 0, network.gate()
        x, y = ex.create_dn_tensor([1]), ex.create_dn_tensor([0], on=1)
        ex.memset(x, 5, after=[closed])
        for _ in range(5):
            ex.memcpy(y, x)
            ex.memcpy(x, y)
        ex.memset(ex.create_dn_tensor([0], on=1), 1, after=[x.token])
        network.run()
        network.host.at = lambda *_: None
        resolve(None)
        network.run()
        assert not any(process.worker.engine._held for process in network.workers)


def test_an_op_is_never_seen_done_before_one_that_it_comes_after():
    for seed in range(10):
        with simulated(seed, 2) as (ex, network):
            tokens = [ex.create_dn_tensor([0]).token]
            for step in range(6):
                tokens.append(ex.create_dn_tensor([0], on=~step % 2, after=tokens[-1:]).token)
            while network.step():
                done = [token.done() for token in tokens]
                assert done == sorted(done, reverse=True)
            assert all(done)


@pytest.mark.parametrize("inline", [0, 1 << 18])
def test_a_copy_is_never_awaited_done_before_the_op_that_wrote_its_source(inline):
    for seed in range(10):
        with simulated(seed, 2, limits={transfer: {"INLINE_BYTES": inline}}) as (ex, network):
            x = ex.create_dn_tensor([1])
            moved = x.to(1).token
            ex._stream.table.begin_wait(moved, lambda _: None)
            while not moved.done():
                assert network.step()
            assert x.token.done()


def test_a_sender_that_dies_with_its_message_unsent_fails_the_copy_but_not_an_after():
    with simulated(0, 2) as (ex, network):
        network.workers[0].send = lambda *_: None
        x = ex.create_dn_tensor([1])
        copy, later = x.to(1), ex.create_dn_tensor([2], on=1, after=[x.token])
        network.run()
        assert (x.token.result(0), later.token.result(0), copy.token.done()) == (None, None, False)
        network.crash(network.workers[0], "killed")
        network.run()
        with pytest.raises(tr.WorkerLostError, match="killed"):
            copy.token.result(0)


def test_a_copy_to_a_worker_that_is_being_replaced_waits_for_it():
    with simulated(0, 2) as (ex, network):
        network.flakiness, x = 0, ex.create_dn_tensor([3])
        network.crash(network.workers[1], "killed")
        while ex._stream.client.pool.queues[1].peer is not None:
            network.step()
        result = ex.read(x.to(1))
        network.run()
        assert result.result(0) == [3]


def test_large_copies_beyond_the_advance_wait_for_credit_and_gated_ones_hold_none():
    with simulated(0, 2, limits={transfer: {"INLINE_BYTES": 0}, credits: {"BUDGET": 8}}) as (ex, network):
        x = ex.create_dn_tensor([1])
        gated = ex.create_dn_tensor(x, on=1, after=network.gate()[0])
        copies, most = [x.to(1) for _ in range(6)], 0
        while network.step():
            most = max(most, len(network.workers[0].worker.engine._under_way))
        assert most == 1
        assert all(each.token.done() for each in copies)
        assert not gated.token.done()
