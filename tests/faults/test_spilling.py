"""Tensors that together are larger than `memory_limit`."""

import contextlib
import errno
import os
from unittest import mock

import numpy as np
import pytest

import tensorrelay as tr
from tests.faults import resharding
from tests.faults.simulation import run_schedule
from tests.support.interpreter import interpreted

SIZE = 1024
BYTES = 8 * SIZE
ON_CPU, AS_A_GPU = 0, 2
"""Seeds of the simulation. The second gives each worker a share of host memory."""


def fill(ex, count):
    return [ex.shard(np.arange(SIZE, dtype=float) + at) for at in range(count)]


def assert_intact(tensors):
    for at, tensor in enumerate(tensors):
        np.testing.assert_array_equal(np.asarray(tensor), np.arange(SIZE) + at)


def test_a_schedule_that_spills_ends_with_numpys_values_or_a_documented_error(tmp_path):
    for seed in range(4):
        for favourite in None, "collective", "replay":
            run_schedule(seed, 5 if favourite else 3, favourite, str(tmp_path))
        resharding.run_schedule(seed, str(tmp_path))


@pytest.mark.parametrize("seed", [ON_CPU, AS_A_GPU])
def test_a_loop_over_four_times_the_limit_gives_numpys_values(seed, tmp_path):
    with interpreted(seed, 2, memory_limit=2 * BYTES, spill_dir=str(tmp_path)) as (ex, network):
        assert network.workers[0].backend.asynchronous == (seed == AS_A_GPU)
        tensors, hosts = fill(ex, 16), [np.arange(SIZE, dtype=float) + at for at in range(16)]
        for _ in range(4):
            for each in (*tensors, *hosts):
                each[1:-1] = (each[2:] + each[:-2]) / 2 + 1
        # As one fused kernel this would need all sixteen at once.
        np.testing.assert_array_equal(np.asarray(sum(tensors)), sum(hosts))
        stats = ex.stats().result()
        assert stats.live_tensors == 32
        assert stats.spilled_bytes >= 4 * 12 * BYTES
        assert not os.listdir(tmp_path)


def test_the_buffer_needed_last_leaves_and_one_that_is_only_read_is_written_once(tmp_path):
    with interpreted(memory_limit=4 * BYTES + 512, spill_dir=str(tmp_path)) as (ex, network):
        tensors = fill(ex, 5)
        ex.synchronize().result()
        before, (gate, open_gate) = ex.stats().result().spilled_bytes, network.gate()
        # Behind the gate, the worker sees all six passes before it runs one.
        first = ex.call(int, on=0, after=[gate])
        reads = [ex.read(each.shards[0], after=[first]) for _ in range(6) for each in tensors]
        network.run()
        with mock.patch("os.pwrite", wraps=os.pwrite) as write:
            open_gate(None)
            assert [read.result()[0] for read in reads] == [*range(5)] * 6
        # Evicting the least recently used would miss all 30 times.
        assert ex.stats().result().spilled_bytes - before <= 8 * BYTES
        assert write.call_count <= 5


def test_a_full_disk_fails_only_that_op_and_loses_no_tensor(tmp_path):
    with interpreted(memory_limit=2 * BYTES, spill_dir=str(tmp_path)) as (ex, _):
        tensors = fill(ex, 4)
        ex.synchronize().result()
        with (
            mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "No space left on device")),
            pytest.raises(tr.OutOfMemoryError, match=r"spill_dir .* No space left"),
        ):
            np.asarray(tensors[3] + 1)
        assert_intact(tensors)


def test_the_error_names_spill_dir_only_where_that_would_help():
    with interpreted(memory_limit=2 * BYTES) as (ex, _):
        x, y = fill(ex, 2)
        with pytest.raises(tr.OutOfMemoryError, match="spill_dir"):
            np.asarray(x + 1)
        with pytest.raises(tr.OutOfMemoryError) as caught:
            np.asarray(x + y)
        assert "spill_dir" not in str(caught.value)


def test_a_graph_is_replayed_on_tensors_that_were_spilled_in_between(tmp_path):
    with interpreted(0, 2, memory_limit=2 * BYTES, spill_dir=str(tmp_path)) as (ex, _):
        (x,) = fill(ex, 1)
        with ex.capture() as graph:
            x += 1
        for _ in range(2):
            graph.replay(3).result()
            assert_intact(fill(ex, 6))
        np.testing.assert_array_equal(np.asarray(x), np.arange(SIZE) + 6)


def test_a_graph_whose_tensors_do_not_fit_together_says_so_and_loses_nothing(tmp_path):
    with interpreted(0, 2, memory_limit=2 * BYTES, spill_dir=str(tmp_path)) as (ex, _):
        tensors = fill(ex, 6)
        with ex.capture() as graph:
            for each in tensors:
                each += 1
        with pytest.raises(
            tr.OutOfMemoryError, match=r"graph needs all of its tensors at once: 24,576 bytes"
        ):
            graph.replay().result()
        for each in tensors:
            ex.recover(each)
        assert_intact(tensors)


NEEDS_ROOM = {
    "a result": lambda ex, x: (x + 1, np.arange(SIZE) + 1),
    "a temporary": lambda ex, x: (ex.memcpy(x, x[::-1]) and x, np.arange(SIZE)[::-1]),
    "a collective": lambda ex, x: (x.to(1), np.arange(SIZE)),
}
needs_room = pytest.mark.parametrize("name", NEEDS_ROOM)
on_either = pytest.mark.parametrize("seed", [ON_CPU, AS_A_GPU])


@contextlib.contextmanager
def beside_a_collective(seed, folder):
    """Gives a tensor on worker 0, and one on each worker. Their all-reduce pins 3 / 4 of the memory."""
    with interpreted(seed, 2, memory_limit=4 * BYTES - 64, spill_dir=str(folder)) as (ex, network):
        x = ex.create_dn_tensor(np.arange(SIZE, dtype=float))
        pair = [ex.create_dn_tensor(np.ones(SIZE), on=at) for at in (0, 1)]
        network.is_gated = lambda: True
        ex.synchronize().result()
        yield ex, network, x, pair


def start(ex, network, pair):
    reduced = ex.all_reduce(pair)
    while not network.workers[0].worker.store.pins:
        assert network.step()
    return reduced


@on_either
@needs_room
def test_an_op_waits_for_the_memory_that_a_collective_pins_however_slow_its_peer_is(name, seed, tmp_path):
    with beside_a_collective(seed, tmp_path) as (ex, network, x, pair):
        network.workers[1].asleep_until = network.now + 100
        ex.call(len, pair[1], writes=[pair[1]])
        start(ex, network, pair)
        result, expected = NEEDS_ROOM[name](ex, x)
        np.testing.assert_array_equal(np.asarray(result), expected)
        assert np.asarray(pair[0])[0] == 2


@needs_room
def test_an_op_does_not_wait_for_ever_on_a_collective_that_the_user_holds_up(name, tmp_path):
    with beside_a_collective(ON_CPU, tmp_path) as (ex, network, x, pair):
        gate, open_gate = network.gate()
        ex.call(len, pair[1], writes=[pair[1]], after=[gate])
        start(ex, network, pair)
        with pytest.raises(tr.OutOfMemoryError, match="that are under way"):
            np.asarray(NEEDS_ROOM[name](ex, x)[0])
        open_gate(None)
        ex.recover(x)
        assert (np.asarray(pair[0])[0], np.asarray(x)[1]) == (2, 1)


def test_an_op_does_not_wait_for_ever_behind_a_function_which_may_be_waiting_for_it(tmp_path):
    with beside_a_collective(ON_CPU, tmp_path) as (ex, network, x, pair):
        began = network.now
        network.workers[1].asleep_until = began + 10_000
        ex.call(len, pair[1], writes=[pair[1]])
        start(ex, network, pair)
        with pytest.raises(tr.OutOfMemoryError, match="that are under way"):
            np.asarray(x + 1)
        assert 600 <= network.now - began < 700


def test_an_op_does_not_wait_for_ever_on_an_endless_replay(tmp_path):
    with beside_a_collective(ON_CPU, tmp_path) as (ex, network, x, pair):
        with ex.capture() as graph:
            ex.all_reduce(pair, "max")
        network.workers[1].asleep_until = network.now + 100
        endless = graph.replay(1 << 40)
        while not network.workers[0].worker.store.pins:
            assert network.step()
        with pytest.raises(tr.OutOfMemoryError, match="that are under way"):
            np.asarray(x + 1)
        endless.cancel()


def test_an_op_that_waits_for_memory_can_be_cancelled_and_one_that_can_never_fit_fails(tmp_path):
    with beside_a_collective(ON_CPU, tmp_path) as (ex, network, x, pair):
        network.workers[1].asleep_until = network.now + 100
        reduced, copied = start(ex, network, pair), ex.memcpy(x, x[::-1])
        while not network.workers[0].worker.engine.admission.parked:
            assert network.step()
        copied.cancel()
        with pytest.raises(tr.OpCancelledError):
            copied.result()
        with pytest.raises(tr.OutOfMemoryError, match="must fit together"):
            np.asarray(ex.zeros(5 * SIZE, dtype="float64"))
        assert not reduced.done()


@pytest.mark.parametrize("is_cycle", [False, True])
def test_an_op_waits_for_a_later_collective_only_for_a_while_as_its_peer_may_need_that_op(is_cycle, tmp_path):
    with beside_a_collective(ON_CPU, tmp_path) as (ex, network, _, pair):
        # This fits beside the collective, and its temporary does not.
        x, halves = ex.create_dn_tensor(np.arange(SIZE * 1.5)), [each[: SIZE // 2].copy() for each in pair]
        ex.synchronize().result()
        gate, open_gate = network.gate()
        network.workers[1].asleep_until = network.now + 5
        copied = ex.memcpy(x, x[::-1], after=[gate])
        ex.call(len, halves[1], writes=[halves[1]], after=[copied] * is_cycle)
        reduced = start(ex, network, halves)
        open_gate(None)
        network.run()
        for token in copied, reduced:
            with pytest.raises(tr.OutOfMemoryError) if is_cycle else contextlib.nullcontext():
                token.result()


KEPT = []


def keep(array):
    KEPT.append(array[1:])


def test_a_tensor_stays_while_a_function_keeps_its_array(tmp_path):
    with interpreted(memory_limit=3 * BYTES, spill_dir=str(tmp_path)) as (ex, network):
        x = ex.zeros(SIZE, dtype="float64")
        ex.call(keep, x).result()
        assert_intact(fill(ex, 6))
        x += 5
        ex.synchronize().result()
        assert KEPT.pop()[0] == 5
        assert_intact(fill(ex, 6))
        assert network.workers[0].worker.store.copies
