"""Workers' processes really die."""

import ctypes
import itertools
import os
import resource
import signal

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tensorrelay._client import credits
from tensorrelay_workers.comm.shared import SharedChannels
from tensorrelay_workers.protocol.messages import Message
from tensorrelay_workers.protocol.payload import Stored
from tensorrelay_workers.runtime.mailbox import Mailbox
from tests.support.cuda.gpu import ILLEGAL_ADDRESS
from tests.support.gates import block, eventually
from tests.support.nodes import whole
from tests.support.sandbox import is_alive

pytestmark = pytest.mark.slow

LARGE = np.arange(1 << 21, dtype=np.int32)


@pytest.fixture(scope="module")
def mortal(cluster):
    with tr.Executor(2, device="cpu") as ex:
        yield ex


@pytest.fixture
def ex(mortal):
    whole(mortal)
    yield mortal
    mortal.synchronize().result(timeout=60)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_alive(pid))


def assert_lost(token, worker, cause=""):
    with pytest.raises(
        tr.WorkerLostError, match=rf"worker {worker.index} \(pid {worker.pid} on node {worker.node}.*{cause}"
    ):
        token.result(timeout=60)


def doubled(ex, on):
    x = ex.create_dn_tensor(np.arange(8, dtype=np.int32), on=on)
    ex.tensor_op("add", x, x, x)
    assert ex.read(x).result(timeout=60).tolist() == list(range(0, 16, 2))
    return x


def test_an_idle_worker_is_replaced_unasked_with_a_warm_cache_and_none_of_its_tensors(ex):
    old, victim = doubled(ex, 1), ex.workers[1]
    kill(victim.pid)
    eventually(lambda: ex.workers[1].pid != victim.pid)
    assert ex.workers[1].index == 1
    new = doubled(ex, 1)
    for token in [ex.read(old), ex.memset(old, 1), old.to(0).token, ex.memcpy(old, new)]:
        assert_lost(token, victim)
    assert ex.read(new).result(timeout=60).tolist() == list(range(0, 16, 2))
    counts = ex.stats().result(timeout=60).workers[1]
    assert (counts.compiles, counts.live_tensors) == (0, 1)


def test_a_death_in_an_op_fails_all_that_depends_on_it_and_nothing_else(ex, gate, tmp_path):
    victim, (closed, _) = ex.workers[1], gate()
    x = ex.create_dn_tensor(LARGE, on=1)
    settled = ex.read(x)
    settled_refs = [settled.ref, x.token.ref]
    settled.result(timeout=60)
    running = ex.call(block, tmp_path, x, writes=[x])
    on_peer = x.to(0)
    dependents = [
        running,
        ex.memset(x, 0, after=[closed]),
        on_peer.token,
        ex.read(on_peer),
        ex.read(on_peer, after=[closed]),
        ex.call(int, on=0, after=[running, closed]),
        ex.call(repr, running, on=0),
        ex.wait(running, closed),
    ]
    refs = [token.ref for token in dependents]
    later, resolve = gate()
    unrelated = ex.read(ex.create_dn_tensor(LARGE, on=0), after=[later])
    eventually((tmp_path / "started").exists)
    kill(victim.pid)
    for token, ref in zip(dependents, refs, strict=True):
        assert_lost(token, victim, "worker process has died")
        with pytest.raises(tr.WorkerLostError, match=victim.node):
            ray.get(ref, timeout=60)
    resolve()
    np.testing.assert_array_equal(unrelated.result(timeout=60), LARGE)
    array, nothing = ray.get(settled_refs, timeout=60)
    np.testing.assert_array_equal(array, LARGE)
    assert nothing is None


@pytest.mark.parametrize(
    ("route", "dying", "moment"),
    [
        ("copy", 0, "granted"),
        ("copy", 1, "granted"),
        ("read", 0, "stored"),
        ("ref", 0, "stored"),
    ],
)
def test_a_death_in_a_transfer_gives_the_values_or_the_loss(ex, gate, monkeypatch, route, dying, moment):
    client, victim = ex._stream.client, ex.workers[dying]
    owner, name = (client.table, "resolve") if route == "copy" else (client.pool.results, "collect")
    original, queue = getattr(owner, name), client.pool.queues[dying]

    def killing(*args):
        if args[-1] is None if moment == "granted" else isinstance(args[-1], Stored) and args[-1].lost:
            monkeypatch.undo()
            kill(victim.pid)
        original(*args)

    src, dst = ex.create_dn_tensor(LARGE), ex.create_dn_tensor(shape=LARGE.shape, dtype="int32", on=1)
    ex.synchronize().result(timeout=60)
    monkeypatch.setattr(credits, "BUDGET", 0)  # With no advance, a copy has to ask.
    monkeypatch.setattr(owner, name, killing)
    closed, resolve = gate()
    if route == "copy":
        ex.memcpy(dst, src, after=[closed])
    token = ex.read(dst if route == "copy" else src, after=[closed])
    ref = token.ref if route == "ref" else None
    resolve()
    try:
        np.testing.assert_array_equal(token.result(timeout=60), LARGE)
    except tr.WorkerLostError:
        assert_lost(token, victim)
    else:
        assert (dying, moment) == (0, "stored"), "only data that was already in the store can have arrived"
    eventually(lambda: queue.lost)
    if ref is not None and token._failure is None:
        np.testing.assert_array_equal(ray.get(ref, timeout=60), LARGE)
    elif ref is not None:
        with pytest.raises(tr.WorkerLostError):
            ray.get(ref, timeout=60)
    assert_lost(ex.read((src, dst)[dying]), victim)
    # The survivor keeps its values, and the transfer's credit has come back.
    if dying == 1:
        np.testing.assert_array_equal(ex.read(src.to(1)).result(timeout=60), LARGE)
    assert not client.pool.credits._halves


def die_at_the_second_chunk(method):
    """On a worker."""
    original, chunks = getattr(SharedChannels if method == "send" else Mailbox, method), itertools.count()

    def dying(self, *args):
        if any(isinstance(each, Message) and each.payloads for each in args) and next(chunks):
            os.kill(os.getpid(), signal.SIGKILL)
        original(self, *args)

    setattr(SharedChannels if method == "send" else Mailbox, method, dying)


@pytest.mark.parametrize(("dying", "method"), [(0, "send"), (1, "deliver")])
def test_a_death_half_way_through_a_copy_fails_it_and_the_replacement_is_a_neighbour(ex, dying, method):
    victim, pair = ex.workers[dying], [ex.create_dn_tensor(LARGE, on=on) for on in range(2)]
    ex.call(die_at_the_second_chunk, method, on=dying).result(timeout=60)
    assert_lost(ex.memcpy(pair[1], pair[0]), victim)
    survivor = pair[1 - dying]
    ex.recover(survivor)
    np.testing.assert_array_equal(ex.read(survivor.to(dying).to(1 - dying)).result(timeout=60), LARGE)
    assert not ex._stream.client.pool.credits._halves


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.parametrize("crash", [lambda: os._exit(3), segfault], ids=["exit", "segfault"])
def test_a_crash_in_a_users_function_is_a_death(ex, crash):
    victim = ex.workers[0]
    assert_lost(ex.call(crash), victim, "worker process has died")
    doubled(ex, 0)


def overrun(_):
    """Queues what a kernel that writes out of bounds amounts to, and returns before it runs."""
    import cupy

    cupy.cuda.runtime._gpu.submit(cupy.cuda.get_current_stream().ptr, lambda: ILLEGAL_ADDRESS)


def test_a_sticky_cuda_error_is_a_death_and_the_gpu_goes_to_the_replacement(executors):
    ex = executors("cuda")
    x, neighbour, victim = doubled(ex, 1), doubled(ex, 0), ex.workers[1]
    assert_lost(ex.call(overrun, x, writes=[x]), victim, "(?i:illegal)")
    assert_lost(ex.read(x), victim)
    doubled(ex, 1)
    assert not is_alive(victim.pid)
    assert ex.read(neighbour).result(timeout=60)[1] == 2
    ex.synchronize().result(timeout=60)


def test_gpus_that_another_executor_holds_are_a_clear_error(executors):
    executors("cuda")
    eventually(lambda: not ray.available_resources().get("GPU"))
    with pytest.raises(tr.UsageError, match="needs 1 GPUs, but 0 are free"):
        tr.Executor(1, device="cuda", start_timeout=0.5)


def test_a_relay_that_dies_takes_only_its_pending_refs_and_ends_with_its_executor(cluster, gate):
    def relay():
        ray.get(ex.read(x, after=[ray.put(0)]).ref, timeout=60)
        return ray.get(promises._relay.__ray_call__.remote(lambda _: os.getpid()), timeout=60)

    with tr.Executor(1, device="cpu") as ex:
        x, promises, (closed, resolve) = (
            ex.create_dn_tensor(LARGE),
            ex._stream.client.transport._promises,
            gate(),
        )
        token = ex.read(x, after=[closed])
        ref = token.ref
        kill(relay())
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(ref, timeout=60)
        eventually(lambda: promises._relay is None)
        later = ex.call(int, 7, after=[closed]).ref
        resolve()
        np.testing.assert_array_equal(token.result(timeout=60), LARGE)
        assert ray.get(later, timeout=60) == 7
        pids = [relay(), ex.workers[0].pid]
    eventually(lambda: not any(map(is_alive, pids)))
    assert ray.get(later, timeout=60) == 7, "the Ray that the user started is still there"
