"""Layouts, halos, and the rules across shards."""

import itertools
import pickle
import threading

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tests.support.interpreter import interpreted

HOST = np.arange(28.0).reshape(7, 4)


@pytest.fixture
def three():
    with interpreted(0, 3) as pair:
        yield pair


def test_any_layout_becomes_any_other(many):
    sources = [many.shard(HOST, 0), many.shard(HOST, 1), many.replicate(HOST), many.shard(HOST[::-1])[::-1]]
    for source, axis in itertools.product(sources, [0, 1, None]):
        moved = source.reshard(axis)
        assert [part.worker for part in moved.shards] == list(range(len(many.workers)))
        wanted = [HOST] * len(moved.shards) if axis is None else np.array_split(HOST, len(moved.shards), axis)
        assert [np.asarray(part).tolist() for part in moved.shards] == [part.tolist() for part in wanted]
        np.testing.assert_array_equal(np.asarray(source.to(0)), HOST)
    dense = many.create_dn_tensor(HOST, on=len(many.workers) - 1)
    np.testing.assert_array_equal(np.asarray(many.shard(dense, 1) + many.replicate(dense)), HOST * 2)
    np.testing.assert_array_equal(np.asarray(sources[0].reshard(like=sources[3]) - sources[3]), HOST * 0)


def test_memcpy_memset_and_destroy_take_sharded_tensors(many):
    x, y = many.shard(HOST), many.zeros(HOST.shape, shard=1)
    many.memcpy(y, x)
    many.memset(x, 1)
    np.testing.assert_array_equal(many.read(y).result(), HOST)
    many.memcpy(y, -HOST)
    np.testing.assert_array_equal(np.asarray(x.reshard(1) + y), 1 - HOST)
    many.wait(many.destroy_dn_tensor(x), many.destroy_dn_tensor(y)).result()
    assert many.stats().result().live_tensors == 0


def stencil(u, v):
    v[2:-2, 1:-1] = u[:-4, 1:-1] + 2 * u[4:, 1:-1] - u[1:-3, 2:] * u[2:-2, :-2] / 64
    return v, u


@pytest.mark.parametrize("axis", [0, 1])
def test_a_stencil_reads_its_neighbours_through_the_halo(many, axis):
    host = np.random.default_rng(0).random((9, 6))
    ours, theirs = (u := many.shard(host, axis, halo=2), u.copy()), (host, host.copy())
    for _ in range(3):
        ours, theirs = stencil(*ours), stencil(*theirs)
        for each in (ours[0], theirs[0]):
            each[2:] += 1
            each[1:] = each[:-1]
    np.testing.assert_array_equal(np.asarray(ours[0]), theirs[0])


def test_a_chain_into_a_sharded_reduction_needs_no_temporary():
    big = np.ones((3000, 4))
    with interpreted(0, 3, memory_limit=big.nbytes // 3 + 1000) as (ex, _):
        x = ex.shard(big)
        total = tr.sum(x * 2 + x)  # Not in the assert, which would keep each intermediate.
        assert float(total) == 3 * big.size
        x += x * x
        assert float(tr.vecdot(x, x, axis=0)[0]) == 4 * len(big)


def test_a_kept_operand_of_a_reduction_keeps_its_values(three):
    x = three[0].shard(HOST)
    kept = x * 2
    total = kept.sum()
    x += 1
    assert (float(total), float((kept + 1).sum())) == (HOST.sum() * 2, HOST.sum() * 2 + HOST.size)


MISFITS = {
    r"shapes \(7, 4\) and \(7,\) do not broadcast": lambda ex, x: x + x[:, 0],
    r"lhs is \(7, 4\) and rhs is \(7, 4\)": lambda ex, x: x @ HOST,
    "out of range for axis 0 of size 7": lambda ex, x: x[7],
    "index 9 is out of range": lambda ex, x: x[[9]],
    "two parts are on one worker": lambda ex, x: ex.from_shards([x.shards[0]] * 2),
    "may differ only along axis 1": lambda ex, x: ex.from_shards(x.shards, 1),
    r"pass one of its \.shards": lambda ex, x: ex.all_reduce([x]),
    "does not pickle": lambda ex, x: pickle.dumps(x),
    "cannot go with on=1": lambda ex, x: ex.zeros(3, on=1, shard=0),
    "needs an axis to lie along": lambda ex, x: x.reshard(None, halo=1),
}


@pytest.mark.parametrize("message", MISFITS)
def test_what_does_not_fit_is_an_error_that_names_the_remedy(three, message):
    with pytest.raises(tr.UsageError, match=message):
        MISFITS[message](three[0], three[0].shard(HOST))


def test_an_index_out_of_range_in_a_tensor_fails_the_op(three):
    ex, _ = three
    with pytest.raises(tr.OpError, match="index 7"):
        np.asarray(ex.shard(HOST)[ex.replicate([1, 7])])
    ex.synchronize().result()  # Every worker met it, and it has been seen.
    ex.shard(HOST)[ex.replicate([8])]
    with pytest.raises(tr.OpError, match="index 8") as caught:
        ex.synchronize().result()
    assert "more failed" not in str(caught.value)


def test_one_failed_shard_fails_a_reduction_on_every_worker_but_spares_the_other_shards(three):
    ex, _ = three
    x = ex.shard(HOST)
    ex.call(lambda _: 1 / 0, x.shards[1], writes=[x.shards[1]])
    doubled = x * 2
    for each in (doubled, *x.sum().shards):
        with pytest.raises(tr.OpError, match="ZeroDivisionError"):
            each.token.result()
    np.testing.assert_array_equal(np.asarray(doubled.shards[0]), HOST[:3] * 2)
    ex.recover(x)
    assert float(x.sum()) == HOST.sum()


def test_a_read_can_be_cancelled_and_repr_says_where_things_are(three):
    ex, network = three
    x = ex.shard(HOST)
    token = ex.read(x, after=[network.gate()[0]])
    assert token.cancel()
    ex.synchronize().result()
    assert repr(token).endswith("OpCancelledError>")
    assert repr(x) == "<ShardedTensor float64 (7, 4) split along axis 0 as 3, 2, 2 on workers 0, 1, 2: ready>"


def test_cancelling_an_op_poisons_the_shards_that_it_stops(three):
    ex, network = three
    x = ex.shard(HOST)
    ex.memset(x.shards[1], 0, after=[network.gate()[0]])
    token = ex.memset(x, 1)
    network.run()
    assert token.cancel()
    for each in (token, ex.read(x)):
        with pytest.raises(tr.OpCancelledError):
            each.result()
    assert np.asarray(x.shards[0]).min() == 1


def test_a_destroy_waits_for_its_after_and_frees_every_shard(three):
    ex, network = three
    x, (ref, resolve) = ex.shard(HOST, halo=1), network.gate()
    token = ex.destroy_dn_tensor(x, after=[ref])
    network.run()
    assert not token.done()
    resolve(None)
    token.result()
    assert ex.stats().result().live_bytes == 0


@pytest.mark.parametrize("place", [lambda ex, *a, **k: ex.shard(*a, 1, halo=1, **k), tr.Executor.replicate])
async def test_a_lent_array_is_not_copied_in_the_call(cpu_ex, place, monkeypatch):
    host, put, threads = np.arange(200_000.0).reshape(2, -1), ray.put, set()
    monkeypatch.setattr("ray.put", lambda value: threads.add(threading.current_thread()) or put(value))
    x = place(cpu_ex, host, copy=False)
    await x.token
    assert threads
    assert threading.current_thread() not in threads
    np.testing.assert_array_equal(await cpu_ex.read(x), host)
