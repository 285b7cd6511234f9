"""Waiting for tokens, and their ObjectRefs."""

import asyncio
import pickle

import anyio
import numpy as np
import pytest
import ray
import trio

import tensorrelay as tr
from tensorrelay._client import results


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_an_await_leaves_the_loop_free(cpu_ex, gate, library):
    async def main():
        ref, resolve = gate()
        token = cpu_ex.call(abs, -3, after=[ref])

        async def open_later():
            await anyio.sleep(0.05)
            resolve()

        async with anyio.create_task_group() as group:
            group.start_soon(open_later)
            return await token, await token

    assert anyio.run(main, backend=library) == (3, 3)


def test_an_executor_is_entered_and_left_under_trio(cluster):
    async def main():
        async with tr.Executor(1, device="cpu") as ex:
            return ex.read(ex.create_dn_tensor([1, 2]))

    assert trio.run(main).result(0).tolist() == [1, 2]


async def test_result_works_inside_a_running_loop_as_in_a_notebook(cpu_ex):
    assert cpu_ex.call(abs, -3).result(60) == 3


async def test_tokens_gather(cpu_ex):
    assert await asyncio.gather(*(cpu_ex.call(abs, -n, on=n % 2) for n in range(50))) == list(range(50))


async def test_a_timeout_abandons_only_that_wait(cpu_ex, gate):
    ref, resolve = gate()
    token = cpu_ex.call(abs, -3, after=[ref])
    with pytest.raises(TimeoutError, match=r"call at .*test_tokens.py"):
        token.result(0.01)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(token, 0.01)
    assert not token._listeners
    resolve()
    assert await token == 3


@ray.remote(num_cpus=1)
def doubled(array):
    return 2 * array


def test_a_ray_task_runs_between_two_ops_with_as_many_workers_as_cores(ex):
    assert len(ex.workers) == ray.cluster_resources()["CPU"]
    task = doubled.remote(ex.read(ex.create_dn_tensor(np.arange(4))).ref)
    y = ex.create_dn_tensor(task, shape=(4,), dtype="int64", on=1)
    assert ex.read(y, after=[task]).result(120).tolist() == [0, 2, 4, 6]


def test_a_ref_has_the_same_result_whenever_it_is_asked_for(cpu_ex):
    for size in (4, 100_000):
        token = cpu_ex.read(cpu_ex.create_dn_tensor(np.arange(size)))
        assert token.result(60)[-1] == size - 1
        assert isinstance(token.ref, ray.ObjectRef)
        assert token.ref is token.ref
        np.testing.assert_array_equal(ray.get(token.ref), np.arange(size))


@pytest.mark.parametrize("late", [False, True])
def test_a_ref_fails_with_its_op(cpu_ex, late):
    token = cpu_ex.call(divmod, 1, 0)
    if late:
        with pytest.raises(tr.OpError):
            token.result()
    with pytest.raises(tr.OpError, match="ZeroDivisionError"):
        ray.get(token.ref, timeout=60)


def test_a_large_result_reaches_a_ref_without_passing_through_the_driver(cpu_ex, gate, monkeypatch):
    monkeypatch.delattr(results.Results, "_fetch")
    ref, resolve = gate()
    token = cpu_ex.read(cpu_ex.create_dn_tensor(np.arange(500_000)), after=[ref])
    task = doubled.remote(token.ref)
    resolve()
    assert ray.get(task, timeout=60)[-1] == 999_998
    assert token._opened is None
    assert token.result(60).flags.writeable
    np.testing.assert_array_equal(token.result(), np.arange(500_000))


def test_refs_and_results_outlive_their_executor(cluster):
    with tr.Executor(1, device="cpu") as ex:
        x = ex.create_dn_tensor(np.arange(500_000))
        early, late = ex.read(x).ref, ex.read(x)
    for values in (ray.get(early, timeout=60), late.result(0), ray.get(late.ref)):
        np.testing.assert_array_equal(values, np.arange(500_000))


@pytest.mark.slow
def test_thousands_of_pending_refs_starve_nothing(cpu_ex, gate):
    ref, resolve = gate()
    x = cpu_ex.create_dn_tensor(np.zeros(1))
    cpu_ex.memset(x, 1, after=[ref])
    pending = [cpu_ex.memset(x, 2).ref for _ in range(2500)]
    assert ray.get(cpu_ex.call(abs, -1).ref, timeout=60) == 1
    resolve()
    assert ray.get(pending, timeout=120) == [None] * 2500


def test_tokens_handles_and_executors_do_not_pickle(cpu_ex):
    x = cpu_ex.create_dn_tensor([1])
    for value in (x, x.token, cpu_ex):
        with pytest.raises(tr.UsageError, match="does not pickle"):
            pickle.dumps(value)
