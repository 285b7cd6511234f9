"""Which tensor indices the workers check, and what waits meanwhile."""

from unittest import mock

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay_workers.backends.library import indexing
from tensorrelay_workers.runtime.worker import Worker
from tests.support.interpreter import interpreted

HOST = np.array([3.0, 1.0, 4.0, 1.5, 9.0])
WILD = np.array([7, -90, 2, 2**40])


@pytest.fixture
def ex():
    with interpreted() as (ex, _):
        yield ex


def lent(ex, values):
    """The driver does not look at a lent array."""
    return ex.create_dn_tensor(np.array(values), copy=False)


def checks(work):
    with mock.patch.object(indexing, "require_index", wraps=indexing.require_index) as check:
        np.asarray(work())
    return check.called


def test_indices_that_are_in_range_by_how_they_were_made_are_not_checked(ex):
    x, wild = ex.create_dn_tensor(HOST), lent(ex, WILD)
    known = [tr.argsort(x)[::-1], x.argmax(), ex.topk(x, 2)[1], ex.arange(3) * 2 - 1, wild % 5]
    for index in *known, tr.clip(wild, -5, 4), ex.create_dn_tensor([4, -5]):
        assert not checks(lambda index=index: x[index])
    for index in lent(ex, 1), wild[:1] % 6, tr.clip(wild[2:], -6, 4):
        assert checks(lambda index=index: x[index])


WRITES = {
    "assignment": lambda ex, index: index.__setitem__(0, lent(ex, 5)),
    "in place": lambda ex, index: index.__iadd__(5),
    "memset": lambda ex, index: ex.memset(index[:1], 5),
    "scatter": lambda ex, index: index.__setitem__([0], 5),
    "a write that is not declared": lambda ex, index: ex.call(np.add.at, index, [0], 5),
    "a wrapping cast": lambda ex, index: tr.astype(tr.astype(index + 261, "uint8"), "int64"),
}


@pytest.mark.parametrize("name", WRITES)
def test_an_index_that_may_have_left_its_range_is_checked_again(ex, name):
    x = ex.create_dn_tensor(HOST)
    for _ in range(20 if name == "memset" else 1):  # A call that has come often takes a shorter way.
        index = lent(ex, [0]) % 5
        changed = WRITES[name](ex, index)
    with pytest.raises(tr.OpError, match="index 5 is out of range"):
        np.asarray(x[changed if name == "a wrapping cast" else index])


def test_a_graph_trusts_only_the_indices_that_it_makes(ex):
    x, index, out = ex.create_dn_tensor(HOST), ex.create_dn_tensor([1]), ex.zeros(1)
    with ex.capture() as wrapping:
        out[...] = x[index % 5]
    with ex.capture() as shifting:
        out[...] = x[index + 1]
    index[...] = 7
    assert not checks(lambda: wrapping.replay().result())
    with pytest.raises(tr.OpError, match="index 8 is out of range"):
        shifting.replay().result()


def test_on_an_asynchronous_device_only_dependents_wait_for_the_check(monkeypatch):
    held, watch = [], Worker.watch
    monkeypatch.setattr(Worker, "watch", lambda *call: held.append(call))
    with interpreted(seed=4) as (ex, network):
        assert network.workers[0].backend.asynchronous
        x, out = ex.create_dn_tensor(HOST), ex.create_dn_tensor([-1.0, -1.0])
        good, bad, cancelled = (x[lent(ex, [0, last])] for last in (4, 5, 1))
        out[...] = bad * 2
        assert float(x.sum()) == HOST.sum()
        cancelled.token.cancel()
        assert len(held) == 3
        assert not good.token.done()
        with pytest.raises(tr.OpCancelledError):
            cancelled.token.result()
        for call in held:
            watch(*call)
        assert np.asarray(good).tolist() == [3, 9]
        with pytest.raises(tr.OpError, match="index 5 is out of range for axis 0 of size 5"):
            out.token.result()
        for tensor, untouched in (out, -1), (bad, 0):
            ex.recover(tensor)
            assert np.asarray(tensor).tolist() == [untouched] * 2
