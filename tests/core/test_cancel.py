"""Cancellation stops an op that has not started and what depends on it, and strands nothing."""

import numpy as np
import pytest

import tensorrelay as tr
from tests.support.gates import block, eventually


@pytest.mark.parametrize("size", [4, 100_000])
def test_cancelling_a_held_op_stops_its_dependents_and_releases_the_rest(ex, gate, size):
    never, _ = gate()
    x, y = ex.create_dn_tensor(np.ones(size)), ex.create_dn_tensor(np.ones(size))
    held = ex.tensor_op("add", x, x, y, after=[never])
    dependent, overwrite = ex.read(y.to(1)), ex.memset(x, 3)
    ex.stats().result(60)
    assert held.cancel()
    for token in (held, dependent):
        with pytest.raises(tr.OpCancelledError):
            token.result(60)
    assert overwrite.result(60) is None
    ex.recover(y)
    assert ex.read(y).result(60).min() == 1
    assert not held.cancel()


def test_an_op_cancelled_behind_another_holds_nobody_behind_that_one(ex, gate):
    ref, resolve = gate()
    x, y = ex.create_dn_tensor(np.ones(2)), ex.create_dn_tensor(np.ones(2))
    ex.memset(x, 2, after=[ref])
    middle = ex.memcpy(y, x)
    ex.stats().result(60)
    middle.cancel()
    ex.memset(y, 5)
    assert ex.read(y).result(60).tolist() == [5, 5]
    resolve()


@pytest.mark.parametrize("size", [4, 100_000])
def test_both_sides_of_a_cancelled_copy_agree(ex, gate, size):
    never, _ = gate()
    src, dst = ex.create_dn_tensor(np.ones(size)), ex.create_dn_tensor(np.zeros(size), on=1)
    copy = ex.memcpy(dst, src, after=[never])
    ex.stats().result(60)
    copy.cancel()
    with pytest.raises(tr.OpCancelledError):
        copy.result(60)
    assert ex.memset(src, 2).result(60) is None
    ex.recover(dst)
    assert ex.read(dst).result(60).max() == 0


def test_a_running_function_completes_while_the_op_behind_it_is_cancelled(ex, tmp_path):
    running, queued = ex.call(block, tmp_path), ex.call((tmp_path / "ran").touch)
    eventually((tmp_path / "started").exists)
    running.cancel()
    queued.cancel()
    with pytest.raises(tr.OpCancelledError):
        queued.result(60)
    (tmp_path / "go").touch()
    assert running.result(60) is None
    ex.stats().result(60)
    assert not (tmp_path / "ran").exists()


def test_a_cancellation_runs_down_a_long_chain(cpu_ex, gate):
    never, _ = gate()
    x = cpu_ex.create_dn_tensor(np.ones(2))
    first = cpu_ex.memset(x, 1, after=[never])
    for _ in range(20_000):
        last = cpu_ex.tensor_op("add", x, x, x)
    cpu_ex.stats().result(60)
    first.cancel()
    with pytest.raises(tr.OpCancelledError):
        last.result(60)
