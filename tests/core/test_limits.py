"""Memory limits, and the bound on work in flight."""

import asyncio
import threading

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._client import commands
from tensorrelay._client.commands import LIMIT
from tensorrelay._passes.replay import MOST_CALLS
from tests.faults.simulation import simulated
from tests.support.gates import block, eventually
from tests.support.usage import baseline

MIB = 1 << 20


@pytest.fixture(scope="module")
def limited(cluster):
    with tr.Executor(1, device="cpu", memory_limit=10 * MIB) as ex:
        yield ex


@pytest.fixture
def small(limited):
    assert baseline(limited).live_bytes == 0
    return limited


def test_an_op_past_the_limit_fails_alone_and_leaves_usage_as_it_was(small):
    kept = small.create_dn_tensor(np.ones(6 * MIB, "int8"))
    refused = small.create_dn_tensor(shape=5 * MIB, dtype="int8")
    with pytest.raises(
        tr.OutOfMemoryError, match=r"5,242,880 bytes with 6,291,456 in use.*10,485,760"
    ) as caught:
        small.read(refused).result(60)
    assert small.stats().result().live_bytes == 6 * MIB
    del kept
    small.memset(refused, 1)
    assert small.read(refused).result(60).all()
    assert caught.value


def test_an_op_that_runs_out_half_way_gives_back_what_it_took(small):
    x = small.create_dn_tensor(np.ones(2 * MIB, "int8"))
    values, _ = small.topk(x, 2 * MIB)
    with pytest.raises(tr.OutOfMemoryError):
        values.token.result()
    assert small.stats().result().live_bytes == 2 * MIB


def test_a_temporary_counts_against_the_limit_and_the_output_keeps_its_values(small):
    x = small.create_dn_tensor(np.arange(MIB))
    with pytest.raises(tr.OutOfMemoryError):
        small.memcpy(x, x[::-1]).result()
    small.recover(x)
    np.testing.assert_array_equal(small.read(x).result(), np.arange(MIB))


def test_dropped_tensors_make_room_in_program_order(small):
    for _ in range(50):
        small.create_dn_tensor(shape=8 * MIB, dtype="int8")
    assert small.synchronize().result(60) is None


def test_more_than_the_device_has_is_refused_and_the_worker_lives(ex):
    workers = ex.workers
    with pytest.raises(tr.OutOfMemoryError, match="requested 35,184,372,088,832 bytes"):
        ex.create_dn_tensor(shape=1 << 45, dtype="int8").token.result(60)
    assert ex.call(abs, -1).result(60) == 1
    assert ex.workers == workers


def test_plain_code_waits_past_the_bound(cpu_ex, tmp_path):
    x, tokens = cpu_ex.create_dn_tensor(np.ones(1)), []
    cpu_ex.call(block, tmp_path)
    thread = threading.Thread(target=lambda: tokens.extend(cpu_ex.memset(x, 1) for _ in range(2 * LIMIT)))
    thread.start()
    eventually(lambda: len(tokens) > LIMIT - 10)
    thread.join(0.3)
    assert len(tokens) <= LIMIT + MOST_CALLS
    (tmp_path / "go").touch()
    thread.join()
    assert tokens[-1].result(60) is None


async def test_an_event_loop_never_waits_and_ready_gives_backpressure(cpu_ex, tmp_path):
    x = cpu_ex.create_dn_tensor(np.ones(1))
    await cpu_ex.ready()
    cpu_ex.call(block, tmp_path)
    for _ in range(LIMIT + 5000):
        cpu_ex.memset(x, 1)
    ready = cpu_ex.ready()
    await asyncio.sleep(0.2)
    assert not ready.done()
    (tmp_path / "go").touch()
    await ready


def test_ops_behind_a_gate_that_opens_later_do_not_count(cpu_ex, gate):
    ref, resolve = gate()
    total, one = cpu_ex.create_dn_tensor([0]), cpu_ex.create_dn_tensor([1])
    cpu_ex.memset(total, 0, after=[ref])
    for _ in range(LIMIT + 5000):
        cpu_ex.tensor_op("add", total, one, total)
    resolve()
    assert cpu_ex.read(total).result(60).tolist() == [LIMIT + 5000]


def test_held_copies_take_no_credit_from_later_ones(cpu_ex, gate, monkeypatch):
    monkeypatch.setattr("tensorrelay._client.credits.BUDGET", 1)
    ref, resolve = gate()
    src = cpu_ex.create_dn_tensor(np.arange(100_000))
    held = [cpu_ex.create_dn_tensor(src, on=1, after=[ref]) for _ in range(20)]
    assert cpu_ex.read(src.to(1)).result(60)[-1] == 99_999
    resolve()
    assert cpu_ex.read(held[-1]).result(60)[-1] == 99_999


@pytest.mark.parametrize("limit", ["MAX_NAMES", "MAX_NAMED_BYTES"])
def test_a_repeated_call_stays_itself_when_the_driver_runs_out_of_names(limit, monkeypatch):
    with simulated(0, 1) as (ex, network):
        a, b = ex.create_dn_tensor([2.0, 3.0]), ex.create_dn_tensor([5.0, 7.0])
        for turn in range(3):
            with monkeypatch.context() as patch:
                if turn == 1:
                    patch.setattr(commands, limit, 1)
                ex.tensor_op("add", a, b, a)
            if turn == 1:  # These take the numbers that the call's names had.
                ex.tensor_op("max", b, b, b, after=[b.token])
                ex.tensor_op("min", b, b, b, after=[b.token])
        read = ex.read(a)
        network.run()
        assert read.result(0).tolist() == [17, 24]
