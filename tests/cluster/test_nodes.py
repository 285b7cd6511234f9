"""A cluster of two nodes that outlives its drivers, and whose second node dies."""

import functools
import os
import time
from pathlib import Path

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tensorrelay.jobs import search
from tensorrelay_workers.runtime.mailbox import Mailbox
from tests.jobs.reference import assert_exact, normal
from tests.support.gates import block, eventually
from tests.support.nodes import TwoNodes, whole
from tests.support.sandbox import Sandbox, in_child, is_alive

pytestmark = pytest.mark.slow

LARGE = np.arange(1 << 21, dtype=np.int32)


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        (sandbox.folder / "cupy.py").write_text("raise ModuleNotFoundError(name='cupy')")
        yield sandbox


@pytest.fixture(scope="module")
def child(sandbox):
    return sandbox.child()


@functools.cache
def _nodes():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    return TwoNodes(num_gpus=1)


def two_nodes():
    _nodes().restore()
    return _nodes()


def address():
    return two_nodes().address


def join_and_leave(address):
    with tr.Executor(1, device="cpu", address=address) as ex:
        assert ex.call(int, 7).result(60) == 7
        with pytest.raises(tr.UsageError, match="already connected"):
            tr.Executor(address="127.0.0.1:1")
    assert not ray.is_initialized()


def join_and_stay():
    """With no address, it finds the cluster that runs on this machine."""
    ex = tr.Executor(2, device="cpu")
    assert len({worker.node for worker in ex.workers}) == 2
    _ = ex.call(time.sleep, 1000).ref
    relay = ex._stream.client.transport._promises._relay
    return [worker.pid for worker in ex.workers] + [ray.get(relay.__ray_call__.remote(lambda _: os.getpid()))]


def test_a_joined_cluster_outlives_its_drivers_and_their_workers_do_not(sandbox, child):
    driver = sandbox.child()
    driver.run(join_and_leave, child.run(address))
    pids = driver.run(join_and_stay)
    driver.process.kill()
    eventually(lambda: not any(map(is_alive, pids)), 120)


@in_child
def test_a_gpu_without_cupy_is_an_error_that_names_the_extra():
    two_nodes()
    with pytest.raises(tr.UsageError, match=r"CuPy is not installed.*\[cuda12\]"):
        tr.Executor()


@in_child
def test_copies_after_collectives_and_replays_cross_nodes():
    nodes = two_nodes()
    with tr.Executor(2, device="cpu") as ex:
        assert len({worker.node for worker in ex.workers}) == 2
        for size in (0, 3, 100_000, 9 << 19):
            host = np.arange(size, dtype=np.int32)
            x = ex.create_dn_tensor(host)
            y = x[::-1].to(1)
            ex.all_reduce([x, y])
            np.testing.assert_array_equal(ex.read(y.to(0)).result(60), host + host[::-1])

        (closed, resolve), (failing, fail) = nodes.gate(), nodes.gate()
        x, y = (ex.create_dn_tensor(np.int32([on]), on=on) for on in range(2))
        later = ex.memset(y, 2, after=[ex.memset(x, 1, after=[closed])])
        ex.call(int, on=1).result(60)
        assert not later.done()
        resolve()
        for _ in range(50):
            ex.memcpy(y, x)
            ex.memcpy(x, y)
        with ex.capture() as graph:
            ex.all_reduce([x, y])
            ex.memcpy(x, y + 1)
        graph.replay(times=10)
        assert [ex.read(each).result(60)[0] for each in (x, y)] == [3 * 2**9, 3 * 2**9 - 1]

        poisoning = ex.memset(x, 0, after=[failing])
        dependents = [x.to(1).token, ex.memset(y, 0, after=[poisoning])]
        fail(KeyError("upstream"))
        for token in dependents:
            with pytest.raises(tr.OpError, match="upstream"):
                token.result(60)
        # Though these nodes share a machine, none of that went through shared memory.
        assert not ex.call(lambda: "/memfd:tensorrelay " in Path("/proc/self/maps").read_text()).result(60)


def block_at_the_next_payload(folder):
    """On a worker. That payload then never arrives."""

    def deliver(mailbox, message, lent):
        if message.payloads:
            Mailbox.deliver = original
            block(folder)
        else:
            original(mailbox, message, lent)

    original, Mailbox.deliver = Mailbox.deliver, deliver


@in_child
def test_a_nodes_death_fails_what_depends_on_it_and_its_worker_moves():
    nodes = two_nodes()
    with tr.Executor(2, device="cpu") as ex:
        survivor, victim = sorted(ex.workers, key=lambda worker: worker.node == nodes.second.node_id)
        closed, _ = nodes.gate()
        x = ex.create_dn_tensor(LARGE, on=victim.index)
        ex.tensor_op("add", x, x, x)
        settled = [ex.read(x), ex.read(x)]
        early_ref = settled[0].ref
        ex.wait(*settled).result(60)
        kept, other = x.to(survivor.index), ex.create_dn_tensor(LARGE, on=survivor.index)
        kept.token.result(60)

        # The node dies with a payload on its way to the survivor.
        folder = Path.cwd()
        ex.call(block_at_the_next_payload, folder, on=survivor.index).result(60)
        start, resolve = nodes.gate()
        ex.memset(x, 1, after=[start])
        dependents = [ex.memcpy(other, x), ex.read(other, after=[closed]), ex.memset(x, 2, after=[closed])]
        refs = [token.ref for token in dependents]
        resolve()
        eventually((folder / "started").exists)
        nodes.kill_second()
        (folder / "go").touch()
        for token, ref in zip(dependents, refs, strict=True):
            with pytest.raises(tr.WorkerLostError, match=f"worker {victim.index} .* node {victim.node}"):
                token.result(120)
            with pytest.raises(tr.WorkerLostError):
                ray.get(ref, timeout=60)
        with pytest.raises(tr.WorkerLostError, match="node"):
            ex.read(x).result(60)
        for array in [*ray.get([early_ref, settled[1].ref], timeout=60), ex.read(kept).result(60)]:
            np.testing.assert_array_equal(array, 2 * LARGE)

        assert whole(ex)[victim.index].node == survivor.node
        y = kept.to(victim.index)
        ex.tensor_op("add", y, y, y)
        np.testing.assert_array_equal(ex.read(y).result(60), 4 * LARGE)
        assert ex.stats().result(60).workers[victim.index].compiles == 0


@in_child
def test_the_search_finishes_across_a_nodes_death():
    nodes, corpus, queries = two_nodes(), normal(40_000, 256), normal(12, 256)
    np.save("corpus.npy", corpus)

    def progress(stage, done, total):
        if stage == "load" and done == total and nodes.second:
            nodes.kill_second()

    hits = search("corpus.npy", queries, workers=2, device="cpu", progress=progress)
    assert nodes.second is None
    assert_exact(hits, corpus, queries, 10)
