"""What `result()` gives is the caller's own: whatever is done to it, refs and ops get the op's result."""

import gc
import threading
import weakref

import numpy as np
import pytest
import ray
import scipy.sparse

import tensorrelay as tr
from tests.support.gates import eventually

SOURCES = {
    "dense": lambda ex, size, after: ex.read(ex.create_dn_tensor(np.ones(size)), after=after),
    "sharded": lambda ex, size, after: ex.read(ex.shard(np.ones(size)), after=after),
    "replicated": lambda ex, size, after: ex.read(ex.replicate(np.ones(size)), after=after),
    "sparse": lambda ex, size, after: ex.read(ex.create_sp_mat(identity(size)), after=after),
    "sharded sparse": lambda ex, size, after: ex.read(ex.shard(identity(size)), after=after),
    "call": lambda ex, size, after: ex.call(np.ones, size, after=after),
}


def identity(size):
    return scipy.sparse.eye_array(size, format="csr")


def sum_and_zero(result):
    total = result.sum()
    (result.data if scipy.sparse.issparse(result) else result)[...] = 0
    return total


@pytest.mark.parametrize("size", [1000, 100_000])
@pytest.mark.parametrize("source", SOURCES)
def test_writing_to_a_result_changes_nothing_for_refs_and_calls(cpu_ex, gate, source, size):
    ref, resolve = gate()
    token = SOURCES[source](cpu_ex, size, ref)
    calls = [cpu_ex.call(sum_and_zero, token) for _ in range(2)]
    resolve()
    assert sum_and_zero(token.result(60)) == size
    assert token.result().sum() == 0
    calls += [cpu_ex.call(sum_and_zero, token) for _ in range(2)]
    assert [call.result(60) for call in calls] == [size] * 4
    assert ray.get(token.ref).sum() == size


@pytest.mark.parametrize("source", SOURCES)
def test_writing_to_a_result_changes_nothing_for_a_ref_that_was_taken_early(cpu_ex, gate, source):
    ref, resolve = gate()
    token = SOURCES[source](cpu_ex, 100_000, ref)
    early = token.ref
    resolve()
    sum_and_zero(token.result(60))
    assert ray.get(early).sum() == cpu_ex.call(lambda result: result.sum(), token).result(60) == 100_000


def sum_and_bump(value):
    """`np.add.at` writes even an array that is marked read-only."""
    array = value["nested"][0] if isinstance(value, dict) else value
    total = array.sum()
    np.add.at(array, 0, 5)
    return total


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_function_gets_its_own_copy_of_a_token_a_ref_or_a_host_array(cpu_ex, gate, size):
    ref, resolve = gate()
    token = cpu_ex.read(cpu_ex.ones(size), after=ref)
    nested = ray.put({"nested": [np.ones(size)]})
    values = [token.ref, token, nested, np.ones(size)]
    resolve()
    assert [cpu_ex.call(sum_and_bump, value).result(60) for value in values * 2] == [size] * 8
    assert ray.get(token.ref).sum() == token.result().sum() == ray.get(nested)["nested"][0].sum() == size


def test_the_copy_of_a_refs_value_keeps_its_layout_its_aliases_and_its_refs(cpu_ex):
    def look(value):
        return np.isfortran(value[0]), value[0] is value[1], ray.get(value[2])

    array = np.ones((3, 4), order="F")
    assert cpu_ex.call(look, ray.put([array, array, ray.put(7)])).result(60) == (True, True, 7)


def test_a_value_that_only_its_sender_can_pickle_reaches_a_function(cpu_ex):
    class Sent:
        def __reduce__(self):
            return threading.Lock, ()

    assert cpu_ex.call(lambda lock: lock.locked(), ray.put(Sent())).result(60) is False


def test_a_result_that_is_written_after_its_executor_has_closed_leaves_its_ref_alone(cluster):
    with tr.Executor(1, device="cpu") as ex:
        token = ex.call(lambda: {"values": np.ones(100_000)})
    token.result().pop("values")[...] = 0
    assert ray.get(token.ref)["values"].all()


@pytest.mark.parametrize("source", SOURCES)
def test_a_large_result_goes_with_its_token(cpu_ex, source):
    gc.disable()
    try:
        result = weakref.ref(SOURCES[source](cpu_ex, 100_000, ()).result(60))
        eventually(lambda: result() is None)
    finally:
        gc.enable()


def test_a_token_that_is_held_does_not_pin_the_object_store(cpu_ex):
    token = cpu_ex.read(cpu_ex.create_dn_tensor(np.ones(100_000)))
    token.result(60)[...] = 0
    eventually(
        lambda: isinstance(token._fetched.data.base, np.ndarray) and token._fetched.data.base.flags.owndata
    )
    assert ray.get(token.ref).all()
