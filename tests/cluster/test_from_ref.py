"""A tensor whose shape only its worker finds out."""

import gc
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import ray

import tensorrelay as tr
from tests.support.interpreter import interpreted

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture(autouse=True)
def _no_collector():
    """What is dropped must go by its reference count."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def live(ex):
    stats = ex.stats().result(60)
    return stats.live_tensors, stats.live_bytes


def test_the_tensor_has_whatever_shape_and_dtype_the_ref_held(ex):
    arrays = [VALUES, VALUES.T[::-1], VALUES.astype(">i2"), VALUES.astype(ml_dtypes.bfloat16), VALUES[:0]]
    arrays += [np.arange(1 << 19), 2.5, [[True], [False]]]
    tokens = [ex.from_ref(ray.put(array), on=1) for array in arrays] + [ex.from_ref(ray.put({"x": VALUES}))]
    for token, array in zip(tokens, map(np.asarray, [*arrays, VALUES]), strict=True):
        x = token.result(60)
        assert (x.shape, x.dtype.name, x.worker) == (array.shape, array.dtype.name, token is not tokens[-1])
        assert x.token.result(0) is None
        np.testing.assert_array_equal(ex.read(x.to(0)).result(60), array)


def column(rows):
    """As Ray Data gives an Arrow column of lists."""
    return np.fromiter(rows, object)


def test_a_column_of_lists_is_stacked(cpu_ex):
    for batch in column(VALUES), {"x": column(map(column, VALUES))}:
        x = cpu_ex.from_ref(ray.put(batch)).result(60)
        np.testing.assert_array_equal(cpu_ex.read(x).result(60), VALUES, strict=True)


async def test_a_pending_ref_delays_only_what_comes_after_it(cpu_ex, gate):
    ref, resolve = gate()
    token = cpu_ex.from_ref(ref)
    later = cpu_ex.call(int, 1, after=token)
    assert await cpu_ex.call(int, 2) == 2
    assert [token.done(), later.done()] == [False, False]
    resolve(VALUES)
    assert await later == 1
    assert await token is await token


def test_bad_contents_a_failed_ref_a_cancel_and_a_dropped_token_leave_nothing(ex, gate):
    before, (failed, fail), (never, _) = live(ex), gate(), gate()
    fail(KeyError("upstream"))
    for ref, words in [
        (ray.put({"a": VALUES, "b": VALUES}), r"columns \['a', 'b'\].*to_numpy_refs"),
        (ray.put(SimpleNamespace(columns=[VALUES])), "table.*to_numpy_refs"),
        (ray.put(None), "NoneType"),
        (ray.put(np.zeros(3, "datetime64[s]")), "datetime64"),
        (ray.put(np.ma.array(VALUES)), "mask"),
        (ray.put(np.ones((1,) * 33)), "32 dimensions"),
        (ray.put([[1], [2, 3]]), "inhomogeneous"),
        (ray.put(column([VALUES, None])), r"row 0 is \(2, 3, 4\) and row 1 is \(\)"),
        (failed, "upstream"),
    ]:
        with pytest.raises(tr.OpError, match=words) as caught:
            ex.from_ref(ref).result(60)
        assert f"from_ref at {__file__}" in str(caught.value)
    token = ex.from_ref(never)
    assert token.cancel()
    with pytest.raises(tr.OpCancelledError):
        token.result(60)
    ex.from_ref(ray.put(VALUES))
    assert ex.from_ref(ray.put(VALUES)).result(60).shape == VALUES.shape
    ex.synchronize().result(60)
    assert live(ex) == before


def test_a_mistake_is_refused_at_the_call(cpu_ex):
    ex, ref = cpu_ex, ray.put(VALUES)
    token = ex.from_ref(ref)
    for call, words in [
        (lambda: ex.from_ref(VALUES), "create_dn_tensor"),
        (lambda: ex.from_ref(token), r"its \.ref"),
        (lambda: ex.from_ref(ref, on=2), "no worker 2"),
        (lambda: token.ref, "has no ref"),
        (lambda: ex.call(len, [token]), "Await it"),
        (lambda: ex.create_dn_tensor(ref), "from_ref"),
    ]:
        with pytest.raises(tr.UsageError, match=words):
            call()
    with pytest.raises(tr.UsageError, match="from_ref"), ex.capture():
        ex.from_ref(ref)


@pytest.mark.parametrize("seed", range(30))
def test_a_death_a_cancel_or_a_full_worker_at_any_moment_gives_the_tensor_or_its_error(seed):
    fits = seed % 5 > 0
    with interpreted(seed, 1, memory_limit=None if fits else 8) as (ex, network):
        ref, resolve = network.gate()
        token = ex.from_ref(ref)
        resolve(VALUES)
        network.run(seed // 2)
        if seed % 2:
            token.cancel()
        else:
            network.crash(network.workers[0], "killed")
        network.flakiness = 0
        try:
            values = ex.read(token.result()).result()
        except tr.OutOfMemoryError:
            assert not fits
        except tr.OpCancelledError:
            assert seed % 2
        except tr.WorkerLostError:
            assert not seed % 2
        else:
            np.testing.assert_array_equal(values, VALUES)
        del token
        network.run()
        assert live(ex) == (0, 0)
