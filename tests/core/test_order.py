"""Program order, within a worker and between workers."""

import threading

import numpy as np
import pytest

import tensorrelay as tr
from tests.support import oracle
from tests.support.gates import block, eventually
from tests.support.programs import Program
from tests.support.usage import baseline
from tests.support.values import examples


async def test_the_example_of_the_manual_gives_its_values(ex, cluster):
    host_a, host_b = np.arange(6, dtype="float32").reshape(2, 3), np.ones((2, 3), "float32")
    a, b = ex.create_dn_tensor(host_a, on=0), ex.create_dn_tensor(host_b, on=0)
    c = ex.create_dn_tensor(shape=a.shape, dtype="float32", on=0)
    d = ex.create_dn_tensor(shape=a.shape, dtype="float32", on=1)
    added = ex.tensor_op("add", a, b, c, alpha_1=2.0)
    moved = ex.memcpy(d, c)
    ex.destroy_dn_tensor(a, after=[added])
    np.testing.assert_array_equal(await ex.read(d), 2 * host_a + host_b)
    assert await moved.ref is None


@pytest.mark.parametrize(("seed", "side"), [(seed, 260 if seed % 3 == 2 else 6) for seed in examples(3, 30)])
@pytest.mark.parametrize("faults", [False, True])
def test_a_random_program_equals_serial_numpy(ex, gate, seed, side, faults):
    before = baseline(ex).live_bytes
    program = Program(ex, seed, side, gate, faults=faults)
    for _ in range(120 if side < 100 else 40):
        program.step()
    program.finish()
    barrier = ex.synchronize()
    eventually(barrier.done, 200)
    oracle.check_nothing_goes_unreported(program, barrier)
    oracle.check_outcomes(program)
    if barrier._failure:
        with pytest.raises(tr.OpError):
            barrier.result()
    assert ex.stats().result().live_bytes <= before


def test_an_op_behind_an_unresolved_ref_does_not_delay_unrelated_ops(ex, gate):
    ref, resolve = gate()
    held, free = ex.create_dn_tensor(np.ones(4)), ex.create_dn_tensor(np.ones(4))
    gated = ex.memset(held, 2, after=[ref])
    behind = ex.read(held)
    ex.memset(free, 3)
    assert ex.read(free).result(60).tolist() == [3] * 4
    assert not gated.done()
    assert not behind.done()
    resolve()
    assert behind.result(60).tolist() == [2] * 4


def test_a_write_waits_for_an_earlier_held_reader_but_another_reader_does_not(ex, gate):
    ref, resolve = gate()
    x = ex.create_dn_tensor(np.ones(4))
    early = ex.read(x, after=ref)
    assert ex.read(x).result(60).tolist() == [1] * 4
    ex.memset(x, 2)
    late = ex.read(x)
    resolve()
    assert (early.result(60).tolist(), late.result(60).tolist()) == ([1] * 4, [2] * 4)


def test_after_orders_ops_on_different_workers(ex, tmp_path):
    first = ex.call(block, tmp_path, on=0)
    second = ex.call((tmp_path / "go").exists, on=1, after=[first])
    assert ex.call(int, on=1).result(60) == 0
    assert not second.done()
    (tmp_path / "go").touch()
    assert second.result(60) is True


def test_a_token_completes_though_a_later_function_in_its_batch_never_returns(ex, tmp_path):
    x = ex.create_dn_tensor(np.ones(4))
    ex.call(block, tmp_path)
    eventually(x.token.done)
    (tmp_path / "go").touch()


def test_work_starts_without_a_wait(ex, tmp_path):
    ex.call((tmp_path / "ran").touch)
    eventually((tmp_path / "ran").exists)


def test_threads_may_submit_at_once(ex):
    total, one = (ex.create_dn_tensor(np.full(8, value, "int32")) for value in (0, 1))

    def add():
        for _ in range(2000):
            token = ex.tensor_op("add", total, one, total)
        token.result(60)

    threads = [threading.Thread(target=add) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ex.read(total).result(60).tolist() == [8000] * 8


def test_a_long_chain_of_joins_settles(cpu_ex, gate):
    ref, resolve = gate()
    token = cpu_ex.wait(ref)
    for _ in range(5000):
        token = cpu_ex.wait(token)
    resolve()
    assert token.result(60) is None


def test_a_buffer_lives_until_its_last_handle_and_its_last_op(ex, gate):
    ref, resolve = gate()
    before = baseline(ex)
    x = ex.create_dn_tensor(np.arange(100))
    view = x[10:12]
    ex.destroy_dn_tensor(x).result(60)
    held = ex.read(view, after=[ref])
    del view
    assert ex.stats().result().live_bytes == before.live_bytes + 800
    resolve()
    assert held.result(60).tolist() == [10, 11]
    after = ex.stats().result()
    assert (after.live_tensors, after["live_bytes"]) == (before.live_tensors, before.live_bytes)
    assert sum(worker.live_bytes for worker in after.workers) == after.live_bytes


def test_after_a_streaming_task_means_after_all_of_it(cpu_ex, cluster, tmp_path):
    @cluster.remote
    def stream():
        yield 1
        block(tmp_path)

    token = cpu_ex.call(abs, -1, after=stream.remote())
    eventually((tmp_path / "started").exists)
    assert not token.done()
    (tmp_path / "go").touch()
    assert token.result(60) == 1
