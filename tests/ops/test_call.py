"""Users' functions and objects on a worker."""

import os

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tests.support.gates import eventually


def test_tensors_arrive_in_containers_and_written_ones_change_in_place(ex):
    def accumulate(parts, *, into):
        into["sum"] += parts[0] * parts[1]
        return os.getpid()

    a, out = ex.create_dn_tensor([1.0, 2.0], on=1), ex.create_dn_tensor([1.0, 1.0], on=1)
    token = ex.call(accumulate, [a, a[::-1]], kwargs={"into": {"sum": out}}, writes=[out])
    assert ex.read(out).result().tolist() == [3, 3]
    assert token.result() == ex.workers[1].pid


def test_a_tensor_that_is_not_listed_is_read_only_on_the_cpu(cpu_ex):
    x = cpu_ex.create_dn_tensor([1.0, 2.0])
    with pytest.raises(tr.OpError, match="read-only"):
        cpu_ex.call(lambda array: array.fill(0), x).result()
    cpu_ex.call(lambda array: array.fill(5), x[:1], writes=[x[:1]])
    assert cpu_ex.call(lambda array: np.from_dlpack(array).tolist(), x).result() == [5, 2]


def bump(array):
    """Writes a read-only array, as `np.add.at`, SciPy's `overwrite_a` and any write on a GPU do."""
    if isinstance(array, np.ndarray):
        np.add.at(array, [3], 5)
    else:
        array[3:4] += 5


def test_a_stencil_sees_a_write_that_was_not_listed(ex):
    u = ex.shard(np.zeros(8), halo=1)
    assert not np.asarray(u[:-2] + u[2:]).any()
    ex.call(bump, u.shards[0])
    assert np.asarray(u[:-2] + u[2:]).tolist() == [0, 5, 0, 5, 0, 0]


def test_a_write_that_was_not_listed_keeps_its_place_in_the_program(ex, gate):
    x, (early, let_early_go), (late, let_late_go) = ex.zeros(4), gate(), gate()
    pending, element, held = x + 1, x[3], ex.read(x, after=early)
    ex.call(bump, x)
    ex.call(bump, x, after=late)
    last = ex.read(x)
    ex.call(int).result(60)  # Whatever could pass the held ops has done so by now.
    let_early_go()
    let_late_go()
    assert [held.result(60)[3], float(pending[3]), float(element), last.result(60)[3]] == [0, 1, 0, 10]


def test_a_cancelled_call_keeps_no_reader_behind_a_held_one(cpu_ex, gate):
    x, (ref, resolve) = cpu_ex.ones(4), gate()
    held, call, later = cpu_ex.read(x, after=ref), cpu_ex.call(len, x), cpu_ex.read(x)
    cpu_ex.call(int).result(60)  # The worker has all three by now.
    call.cancel()
    assert later.result(60).tolist() == [1] * 4
    resolve()
    held.result(60)


def test_a_function_that_fails_poisons_only_what_it_lists(ex):
    x, w = ex.ones(4), ex.replicate(np.ones(4))
    with pytest.raises(tr.OpError, match="ZeroDivision"):
        ex.call(lambda *_: 1 / 0, x, w.shards[0]).result()
    assert np.asarray(x + w).tolist() == [2] * 4


@pytest.mark.parametrize(("dtype", "size"), [("float64", 4), ("float32", 5), ("float64", 300_000)])
def test_a_function_that_changes_one_copy_of_a_replicated_tensor_unlisted_fails_its_next_use(ex, dtype, size):
    w = ex.replicate(np.ones(size, dtype))
    assert ex.call(len, w.shards[1]).result() == size
    assert float(w.sum()) == size
    ex.call(bump, w.shards[1])
    with pytest.raises(
        tr.OpError, match=r"copies of a replicated tensor differ since call at .*test_call.py"
    ):
        np.asarray(ex.zeros(size, shard=0) + w)
    ex.recover(w)
    assert [float(copy.sum()) for copy in w.shards] == [size, size]


def test_a_copy_that_is_only_reordered_or_negated_is_noticed_too(cpu_ex):
    for change in lambda a: np.negative.at(a, [0, 1]), lambda a: np.add.at(a, [0, 1], [1, -1]):
        w = cpu_ex.replicate([1.0, 2.0])
        cpu_ex.call(change, w.shards[0])
        with pytest.raises(tr.OpError, match="differ since call"):
            cpu_ex.read(w).result()


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_returned_tensor_is_copied_before_the_next_op_and_arrives_as_numpy(ex, size):
    x = ex.create_dn_tensor(np.ones(size))
    token = ex.call(lambda array: {"view": array}, x)
    ex.memset(x, 2)
    result = token.result()["view"]
    assert type(result) is np.ndarray
    assert result.flags.writeable
    assert result.sum() == size


@pytest.mark.parametrize("size", [4, 100_000])
def test_tokens_and_refs_arrive_as_their_values(ex, gate, size):
    ref, resolve = gate()
    done = ex.call(np.ones, size)
    done.result()
    pending = ex.call(np.ones, size, on=1, after=[ref])
    nothing = ex.wait()
    token = ex.call(
        lambda *values: [np.sum(value) for value in values], done, pending, ray.put(7), ref, nothing
    )
    resolve(0)
    assert token.result(60) == [size, size, 7, 0, None]


def test_an_object_stays_on_its_worker_under_the_rules_of_a_buffer(ex, gate):
    ref, resolve = gate()
    log = ex.create_object(list, [0], on=1)
    ex.call(list.append, log, 1, writes=[log], after=[ref])
    ex.call(list.append, log, 2, writes=[log])
    seen = ex.call(list, log)
    resolve()
    assert seen.result(60) == [0, 1, 2]
    ex.call(list.remove, log, 9, writes=[log])
    with pytest.raises(tr.OpError):
        ex.call(len, log).result()
    ex.recover(log)
    assert ex.call(len, log).result() == 3


def test_an_object_goes_with_its_handle(cpu_ex, tmp_path):
    class Mortal:
        def __del__(self):
            (tmp_path / "gone").touch()

    mortal = cpu_ex.create_object(Mortal)
    cpu_ex.call(id, mortal).result()
    assert not (tmp_path / "gone").exists()
    del mortal
    assert cpu_ex.call((tmp_path / "gone").exists).result()


def test_refs_in_a_closure_or_a_result_work_and_are_not_kept_for_ever(cpu_ex):
    def is_counted(name):
        return name in ray._private.worker.global_worker.core_worker.get_all_reference_counts()

    def doubler(ref):
        return lambda: [ray.put(2 * ray.get(ref))]

    given = ray.put(21)
    (made,) = cpu_ex.call(doubler(given)).result(60)
    assert ray.get(made) == 42
    names = given.hex(), made.hex()
    del given, made
    eventually(lambda: not cpu_ex.call(is_counted, names[1]).result() and not is_counted(names[0]))


def test_a_fortran_array_keeps_its_order_both_ways(cpu_ex):
    array = np.asfortranarray(np.arange(6).reshape(2, 3))
    strides, back = cpu_ex.call(lambda given: (given.strides, given), array, writes=None).result(60)
    assert strides == back.strides == array.strides
    np.testing.assert_array_equal(back, array)
