"""Tensors that together are larger than `memory_limit`."""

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


def test_an_op_waits_for_a_collective_that_pins_the_memory_it_needs(tmp_path):
    with interpreted(0, 2, memory_limit=4 * BYTES, spill_dir=str(tmp_path)) as (ex, network):
        pair, other = (
            [ex.zeros(SIZE, dtype="float64", on=at) for at in (0, 1)],
            ex.zeros(SIZE, dtype="float64"),
        )
        gate, open_gate = network.gate()
        network.is_gated = lambda: True
        late = ex.call(int, on=1, after=[gate])
        ex.call(np.ndarray.fill, pair[1], 2, writes=[pair[1]], after=[late])
        reduced, read = ex.all_reduce(pair), ex.read(other + 1)
        while not network.workers[0].worker.engine.admission.parked:
            assert network.step()
        open_gate(None)
        reduced.result()
        assert (read.result()[0], np.asarray(pair[0])[0]) == (1, 2)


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
