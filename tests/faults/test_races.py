"""Particular orders of events, forced on the simulated network."""

import contextlib
import gc

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._client import commands, credits, queue
from tests.faults.simulation import simulated

MIB = 1 << 20


@pytest.mark.parametrize("seed", range(8))
def test_a_loop_that_fits_one_turn_at_a_time_never_runs_out_of_memory(seed):
    with simulated(seed, 2, memory_limit=3 * MIB + 100) as (ex, network):
        total = ex.create_dn_tensor(shape=MIB // 4, dtype="int32", on=1)
        for turn in range(12):
            there = ex.create_dn_tensor(np.full(MIB // 4, turn, "int32"), on=0).to(1)
            doubled = ex.create_dn_tensor(shape=total.shape, dtype="int32", on=1)
            ex.tensor_op("add", there, there, doubled)
            ex.tensor_op("add", total, doubled, total)
            del there, doubled
        result = ex.read(total)
        network.run()
        assert set(result.result(0)) == {132}


def test_an_op_does_not_wait_for_ever_for_memory_that_a_gated_op_may_want():
    with simulated(0, 1, memory_limit=3 * MIB) as (ex, network):
        ref, resolve = network.gate()
        network.is_gated = lambda: True
        gated = ex.create_dn_tensor(shape=2 * MIB, dtype="int8", after=ref)
        later = ex.create_dn_tensor(shape=2 * MIB, dtype="int8")
        network.run()
        assert later.token.result(0) is None
        resolve(None)
        network.run()
        with pytest.raises(tr.OutOfMemoryError):
            gated.token.result(0)


def test_a_loop_of_copies_between_workers_keeps_a_bounded_number_of_ops_in_flight():
    limits = {queue: {"BATCH": 4, "WINDOW": 8}, commands: {"LIMIT": 16}}
    with simulated(0, 2, limits=limits) as (ex, _):
        here, there = ex.create_dn_tensor([1]), ex.create_dn_tensor([1], on=1)
        for _ in range(200):
            ex.memcpy(there, here)
            ex.memcpy(here, there)
            assert len(ex._stream.table.unsettled) <= 2 * 17


def test_a_death_fails_a_peers_op_though_its_other_gate_never_opens():
    with simulated(0, 2) as (ex, network):
        network.flakiness = 0
        x = ex.create_dn_tensor([1], after=network.gate()[0])
        y, unrelated = ex.create_dn_tensor([2], on=1), ex.create_dn_tensor([3], on=1)
        copy, dependent = ex.memcpy(y, x, after=network.gate()[0]), ex.read(y, after=network.gate()[0])
        network.run()
        network.crash(network.workers[0], "out of luck")
        network.run()
        old, new, other = ex.memset(x, 5), ex.read(ex.create_dn_tensor([4])), ex.read(unrelated)
        network.run()
        for token in (copy, dependent, old):
            with pytest.raises(tr.WorkerLostError, match=r"worker 0.*out of luck"):
                token.result(0)
        assert (new.result(0), other.result(0)) == ([4], [3])


def test_a_repeated_call_is_checked_again_after_a_destroy_a_death_or_a_close():
    def add(*tensors):
        return ex.tensor_op("add", *tensors)

    with simulated(0, 1) as (ex, network):
        x, y, z = (ex.create_dn_tensor([1]) for _ in range(3))
        for _ in range(3):
            add(x, y, x)
        ex.destroy_dn_tensor(y)
        with pytest.raises(tr.UsageError, match="ended by"):
            add(x, y, x)
        for _ in range(3):
            add(x, z, x)
        result = ex.read(x)
        network.run()
        assert result.result(0) == [7]
        network.crash(network.workers[0], "killed")
        network.run()
        with pytest.raises(tr.WorkerLostError):
            add(x, z, x).result(0)
        fresh = ex.create_dn_tensor([1])
        for _ in range(3):
            add(fresh, fresh, fresh)
    with pytest.raises(tr.UsageError, match="closed"):
        add(fresh, fresh, fresh)


def test_a_snapshot_counts_earlier_ops_that_wait_for_a_kernel_or_a_peer():
    with simulated(0, 2) as (ex, network):
        x = ex.create_dn_tensor(np.ones(MIB, "int32")).to(1)
        ex.memset(x, 2)
        stats = ex.stats()
        network.run()
        assert (stats.result(0).workers[1].launches, stats.result(0).workers[1].live_bytes) == (1, 4 * MIB)


@pytest.mark.parametrize("seed", range(4))
def test_a_copy_that_waits_for_memory_holds_no_credit_that_an_earlier_copy_needs(seed):
    with simulated(seed, 2, memory_limit=2 * MIB + MIB // 2, limits={credits: {"BUDGET": 1}}) as (
        ex,
        network,
    ):
        a, b, _kept = (ex.create_dn_tensor(shape=MIB, dtype="int8", on=on) for on in (0, 0, 1))
        network.run()
        ref, resolve = network.gate()
        network.schedule(1, "a short delay", lambda: resolve(None))
        ex.memset(a[:8], 1, after=ref)
        first = ex.call(np.sum, a.to(1))
        second = ex.call(np.sum, b.to(1))
        network.run()
        assert (first.result(0), second.result(0)) == (8, 0)


def test_later_work_does_not_renew_the_wait_for_memory():
    with simulated(0, 1, memory_limit=1000) as (ex, network):
        network.is_gated = lambda: True
        ex.create_dn_tensor(shape=600, dtype="int8", after=network.gate()[0])
        parked = ex.create_dn_tensor(shape=600, dtype="int8")
        for second in range(60):
            network.schedule(second, "a heartbeat", lambda: ex.call(int))
        while not parked.token.done():
            network.step()
        assert network.now < 30


def test_neither_an_op_that_fits_nor_one_that_never_could_waits_for_memory():
    with simulated(0, 1, memory_limit=1000) as (ex, network):
        ex.memset(ex.create_dn_tensor(shape=400, dtype="int8"), 1, after=network.gate()[0])
        absurd, fitting = (ex.create_dn_tensor(shape=size, dtype="int8") for size in (1 << 32, 590))
        network.run()
        assert fitting.token.result(0) is None
        with pytest.raises(tr.OutOfMemoryError):
            absurd.token.result(0)


@pytest.mark.parametrize("inside_the_driver", [False, True])
@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_finaliser_that_destroys_its_tensor_leaves_other_views_whole(in_a_cycle, inside_the_driver):
    class Owner:
        def __del__(self):
            ended.append(ex.destroy_dn_tensor(self.tensor))

    with simulated(0, 1) as (ex, network):
        tensor, owner, ended = ex.create_dn_tensor([1, 2, 3]), Owner(), []
        view, owner.tensor, owner.cycle = tensor[:2], tensor, owner if in_a_cycle else None
        with ex._stream.lock if inside_the_driver else contextlib.nullcontext():
            del tensor, owner
            gc.collect()
        values = ex.read(view)
        del view
        stats = ex.stats()
        network.run()
        assert (values.result(0).tolist(), ended[0].result(0), stats.result(0).live_bytes) == (
            [1, 2],
            None,
            0,
        )
