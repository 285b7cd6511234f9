"""The link between the driver and a worker, and the callers that use it for themselves while they wait."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import trio

import tensorrelay as tr
from tensorrelay._client import loop, waits
from tensorrelay_workers.comm import connection, dialler
from tests.comm.rig import descriptors
from tests.faults.simulation import simulated
from tests.faults.test_interrupts import interrupt
from tests.support.gates import block, eventually


def links(ex):
    return [queue.link for queue in ex._stream.client.pool.queues]


def connected(ex):
    """Traffic asks for a connection."""
    eventually(lambda: ex.stats().result(60) and all(link.connection for link in links(ex)))
    return ex


@pytest.fixture
def ex(cpu_ex):
    return connected(cpu_ex)


@contextlib.contextmanager
def counted(owner, name):
    calls, original = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: (calls.append(args), original(*args))[1])
        yield calls


def test_ops_results_failures_and_questions_make_no_ray_call(ex):
    x = ex.create_dn_tensor(np.arange(4))
    ex.synchronize().result(60)
    with counted(ex._stream.client.transport, "call") as calls:
        assert ex.read(x + ex.create_dn_tensor([1])).result(60).tolist() == [1, 2, 3, 4]
        assert ex.call(lambda values: {"sum": int(values.sum())}, x).result(60) == {"sum": 6}
        with pytest.raises(tr.OpError, match="division"):
            ex.call(lambda: 1 / 0).result(60)
        assert ex.stats().result(60).live_tensors
    assert [link.describe() for link in links(ex)] == [("unix", "")] * 2
    assert not calls


def test_what_only_ray_can_carry_keeps_its_place_among_the_rest(ex):
    x, reads = ex.zeros(1 << 17, dtype="int32"), []
    for value in range(6):
        ex.memcpy(x, np.full(x.shape, value, np.int32)) if value % 2 else ex.memset(x, value)
        reads.append(ex.read(x if value % 3 else x[:2]))
        time.sleep(0.002)
    assert [set(read.result(60)) for read in reads] == [{value} for value in range(6)]


def test_a_connection_that_breaks_again_and_again_loses_no_op_and_repeats_none(ex, monkeypatch):
    monkeypatch.setattr(dialler, "REDIAL_SECONDS", (0, 0))
    total, one, link = ex.zeros(1, dtype="int64"), ex.ones(1, dtype="int64"), links(ex)[0]
    for cuts in range(1, 9):
        for _ in range(300):
            ex.tensor_op("add", total, one, total)
        read = ex.read(total)
        with ex._stream.lock:
            ex._stream.client.waits.send()
            broken = link.connection
            broken._socket.shutdown([socket.SHUT_RD, socket.SHUT_RDWR][cuts % 2])
        assert read.result(60).tolist() == [300 * cuts]
        eventually(lambda: connected(ex) and link.connection not in (None, broken))  # noqa: B023


def test_a_worker_reads_its_connection_during_a_slow_op(ex, tmp_path):
    running, behind = ex.call(block, tmp_path), ex.call(int)
    eventually((tmp_path / "started").exists)
    behind.cancel()
    with pytest.raises(tr.OpCancelledError):
        behind.result(60)
    (tmp_path / "go").touch()
    assert running.result(60) is None


def test_the_driver_and_a_worker_keep_little_for_each_other(ex):
    x = ex.zeros(50_000, dtype="int32")
    for read in [ex.read(x) for _ in range(40)]:
        read.result(60)
    for _ in range(40):
        token = ex.memcpy(x, np.ones(x.shape, np.int32))
    token.result(60)
    assert not links(ex)[0].session._kept
    assert links(ex)[0]._unacknowledged <= connection.ACK_BYTES


def blocked(ex, x):
    return [ex.read(x + step).result(60)[0] for step in range(20)]


def awaited(ex, x):
    async def client(step):
        return (await ex.read(x + step))[0]

    async def clients():
        return [await client(0), *await asyncio.gather(*map(client, range(1, 20)))]

    return asyncio.run(clients())


@pytest.mark.parametrize("wait", [blocked, awaited])
def test_a_caller_that_waits_needs_no_other_thread_of_the_driver(ex, monkeypatch, wait):
    monkeypatch.setattr(waits, "READ_SECONDS", 60)
    x, thaw = ex.zeros(1), threading.Event()
    ex.synchronize().result(60)
    ex._stream.loop.host.post(lambda: thaw.wait(120))
    try:
        assert wait(ex, x) == list(range(20))
        assert ex.synchronize().result(60) is None
    finally:
        thaw.set()


def test_threads_and_event_loops_of_both_kinds_wait_side_by_side(ex):
    async def on_trio(x):
        return [(await ex.read(x + step))[0] for step in range(20)]

    kinds = [blocked, blocked, awaited, awaited, lambda _, x: trio.run(on_trio, x)]
    with ThreadPoolExecutor(len(kinds)) as pool:
        futures = [pool.submit(kind, ex, ex.zeros(1, on=at % 2)) for at, kind in enumerate(kinds * 4)]
        assert [future.result(120) for future in futures] == [list(range(20))] * len(futures)


async def test_tokens_settle_while_the_event_loop_that_was_reading_is_blocked(ex, tmp_path):
    held = ex.call(block, tmp_path, on=0)
    waiter = asyncio.ensure_future(held)
    await asyncio.sleep(0)
    other = ex.call(int, on=1)
    eventually(other.done)
    (tmp_path / "go").touch()
    eventually(held.done)
    assert await waiter is None


def test_a_fork_sends_nothing_on_its_parents_connection(ex, monkeypatch):
    x = ex.zeros(1)
    with ex._stream.lock, monkeypatch.context() as patch, counted(links(ex)[0], "send") as sent:
        token = ex.read(x)
        patch.setattr(os, "getpid", lambda: 1)
        with pytest.raises(tr.UsageError, match="a forked process cannot wait"):
            token.result()
    assert (sent, token.result(60).tolist()) == ([], [0])


async def test_tasks_that_wait_together_share_batches_and_each_gets_its_own_outcome(ex):
    x, bad = ex.ones(4), ex.zeros(4)
    with pytest.raises(tr.OpError):
        await ex.call(lambda _: 1 / 0, bad, writes=[bad])

    async def client(number):
        for step in range(20):
            token = ex.read(tr.maximum((bad if number == 7 else x) * number + step, 0))
            if number == 7:
                with pytest.raises(tr.OpError, match="division"):
                    await token
            elif number == 8:
                token.cancel()
                with contextlib.suppress(tr.OpCancelledError):
                    assert (await token).tolist() == [8 + step] * 4
            else:
                assert (await token).tolist() == [number + step] * 4

    with counted(links(ex)[0], "send") as sent:
        await asyncio.gather(*map(client, range(64)))
    assert len(sent) < 64 * 20


def wake_ups(_=None):
    """Of this process's threads of ours, but those that post its status once a second."""
    counts = {}
    for thread in threading.enumerate():
        if thread.name.startswith("tensorrelay") and thread.name != "tensorrelay-status":
            with contextlib.suppress(FileNotFoundError):
                status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
                counts[thread.native_id] = status[status.index("voluntary_ctxt_switches") :]
    return counts


def test_an_idle_executor_wakes_no_thread(ex, cluster):
    def look():
        actors = [queue.peer.actor for queue in ex._stream.client.pool.queues]
        return [wake_ups(), *cluster.get([actor.__ray_call__.remote(wake_ups) for actor in actors])]

    def is_still():
        before = look()
        time.sleep(300 * loop.TICK_SECONDS)
        return all(before) and look() == before

    assert float(ex.shard(np.ones(8)).sum()) == 8
    assert awaited(ex, ex.zeros(1))
    eventually(is_still)


async def test_an_executor_leaves_nothing_in_the_event_loop_that_outlives_it(cluster):
    def ours():
        return [name for name in descriptors() if name == "anon_inode:[eventpoll]"]

    before, selector = ours(), asyncio.get_running_loop()._selector
    watched = len(selector.get_map())
    async with tr.Executor(1, device="cpu") as ex:
        await connected(ex).call(int)
        assert len(selector.get_map()) == watched + 1
    await asyncio.sleep(0)
    assert len(selector.get_map()) == watched
    assert len(ours()) <= len(before)


WAITS = {
    "read": lambda ex, x: ex.read(x),
    "collective": lambda ex, x: ex.broadcast([x, ex.zeros(1, dtype="int64", on=1)], 0),
    "barrier": lambda ex, x: ex.synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_at_any_point_of_a_wait_loses_no_op_and_no_report(name, monkeypatch):
    monkeypatch.setattr(dialler, "REDIAL_SECONDS", (0, 0))
    monkeypatch.setattr(waits, "READ_SECONDS", 60)
    with simulated(0, 2, channels="one node") as (ex, network):

        def let_workers_run(_):
            """With the driver's host asleep, and out of Ctrl-C's reach."""
            with uninterrupted():
                network.host.at, at = lambda *event: deferred.append(event), network.host.at
                while not network.links.events() and network.step():
                    pass
                network.host.at = at
                return bool(network.links.events())

        network.flakiness, deferred, read_here = 0, [], 0
        network.delay, network.wires.buffer, network.wires.whole = lambda: 0.001, 1 << 20, 1
        network.links.wait = let_workers_run
        x, one = ex.zeros(1, dtype="int64"), ex.ones(1, dtype="int64")
        for at in itertools.count():
            while not all(link.connection for link in links(ex)) or at == 0 == read_here:
                WAITS[name](ex, x), ex.tensor_op("add", one, one, ex.zeros(1, dtype="int64")), ex.stats()
                network.run()
                read_here = 1
            ex.tensor_op("add", x, one, x)
            token = WAITS[name](ex, x)
            interrupted = interrupt(lambda: token.result(1), at)  # noqa: B023
            while deferred:
                network.host.at(*deferred.pop(0))
            result, barrier = ex.read(x), ex.synchronize()
            network.run()
            network.trace.clear()
            assert (token.done(), result.result(0).tolist(), barrier.result(0)) == (True, [at + 1], None)
            if not interrupted:
                break
        assert at > 100


@contextlib.contextmanager
def uninterrupted():
    profile = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profile)
