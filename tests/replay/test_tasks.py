"""A capture takes in the tasks that its block starts, and no others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import tensorrelay as tr
from tests.support.interpreter import interpreted


@pytest.fixture
def ex():
    with interpreted(workers=2) as (ex, _):
        yield ex


async def add(x, amount):
    await asyncio.sleep(0)
    x += np.full(3, amount)


async def in_a_group(x):
    async with asyncio.TaskGroup() as group:
        for amount in 1, 2:
            group.create_task(add(x, amount))


WAYS = {
    "gather": lambda x: asyncio.gather(add(x, 1), add(x, 2)),
    "wait_for": lambda x: asyncio.wait_for(add(x, 3), 60),
    "a task of a task": lambda x: asyncio.create_task(in_a_group(x)),
    "to_thread": lambda x: asyncio.to_thread(x.__iadd__, 3),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_task_that_the_block_starts_and_awaits_is_captured(ex, way):
    x = ex.zeros(3)
    with ex.capture() as graph:
        await WAYS[way](x)
    assert graph.replay(100).result() == 100
    assert ex.read(x).result().tolist() == [300] * 3


def test_so_is_a_task_of_trio(ex):
    x = ex.zeros(3)

    async def step():
        await trio.lowlevel.checkpoint()
        x[...] += 1

    async def main():
        with ex.capture() as graph:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(step)
        return graph

    trio.run(main).replay(5)
    assert np.asarray(x).tolist() == [5] * 3


async def test_a_task_that_would_be_captured_only_in_part_is_refused(ex):
    x, go = ex.zeros(3), asyncio.Event()

    async def lingering():
        x[...] += 1
        await go.wait()
        x[...] += 10

    with pytest.raises(tr.UsageError, match=r"test_tasks.py.*still running"), ex.capture():  # noqa: PT012
        task = asyncio.create_task(lingering())
        await asyncio.sleep(0)
    go.set()
    await task
    assert ex.read(x).result().tolist() == [10] * 3


async def test_so_is_a_job_on_another_thread(ex):
    x, begun, go = ex.zeros(3), threading.Event(), threading.Event()

    def lingering():
        x[...] += 1
        begun.set()
        go.wait()

    try:
        with pytest.raises(tr.UsageError, match="still running"), ex.capture():  # noqa: PT012
            job = asyncio.create_task(asyncio.to_thread(lingering))
            await asyncio.to_thread(begun.wait)
    finally:
        go.set()
    await job


async def test_ops_that_the_block_gives_to_a_thread_pool_are_refused(ex):
    x = ex.zeros(3)
    with ThreadPoolExecutor(1) as pool, pytest.raises(tr.UsageError, match="thread pool"), ex.capture():
        list(pool.map(x.__iadd__, [1]))
    with pytest.raises(tr.UsageError, match="thread pool"), ex.capture():
        await asyncio.get_running_loop().run_in_executor(None, x.__iadd__, 1)


async def test_a_task_from_before_the_block_and_one_that_starts_after_it_run_as_usual(ex):
    x, y = ex.zeros(3), ex.zeros(3)
    earlier = asyncio.create_task(add(y, 1))
    with ex.capture() as graph:
        x += 1
        await earlier
        later = asyncio.create_task(add(y, 2))
    await later
    graph.replay(5)
    assert [ex.read(each).result().tolist() for each in (x, y)] == [[5] * 3, [3] * 3]
