"""A real cluster whose two nodes have cache folders of their own, and a compiler that keeps a log."""

import contextlib
import errno
import functools
import importlib.util
import itertools
import os
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tensorrelay_workers.actors import cache as actor
from tensorrelay_workers.cache import progress, shared
from tests.cache.rig import cli
from tests.support.gates import eventually
from tests.support.nodes import TwoNodes, whole
from tests.support.sandbox import Sandbox, in_child, is_alive

pytestmark = pytest.mark.slow

# The first compile after `hold` appears stops, and says so, until it is continued.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && exec echo logged 1
cksum < kernel.c >> {folder}/compiled
if mv {folder}/hold {folder}/held 2>/dev/null; then echo $$ $PPID > {folder}/held; kill -STOP $$; fi
case "$1" in -march=*) shift;; esac
exec {zig} cc -target "$(uname -m)-linux-gnu" "$@"
"""
OPS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
FIRST = [(op, "float32") for op in OPS]
_fresh = itertools.product(OPS, ("int8", "int16", "int32", "int64", "float64"))


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
        (sandbox.folder / "cc").write_text(COMPILER.format(folder=sandbox.folder, zig=zig))
        (sandbox.folder / "cc").chmod(0o700)
        yield sandbox


@pytest.fixture(scope="module")
def child(sandbox):
    return sandbox.child()


class Nodes(TwoNodes):
    def __init__(self, head, second):
        self._second = os.path.abspath(second)
        os.environ.update(TENSORRELAY_CACHE_DIR=os.path.abspath(head), TENSORRELAY_CC=os.path.abspath("cc"))
        super().__init__({})
        del os.environ["TENSORRELAY_CACHE_DIR"]

    def restore(self):
        with mock.patch.dict(os.environ, TENSORRELAY_CACHE_DIR=self._second):
            super().restore()


@functools.cache
def nodes():
    return Nodes("head", "second")


@functools.cache
def pair():
    """A worker on each node."""
    nodes()
    return tr.Executor(2, device="cpu")


def start(ex, kernel, on):
    """Submits the op, and gives a function that checks its result."""
    op, dtype = kernel
    x, y = np.arange(1, 9, dtype=dtype), np.full(8, 4, dtype)
    tensors = [ex.create_dn_tensor(each, on=on) for each in (x, y, 0 * x)]
    ex.tensor_op(op, *tensors)
    result = ex.read(tensors[2])
    return lambda: np.testing.assert_array_equal(result.result(60), OPS[op](x, y))


def run(ex, kernels):
    for check in [start(ex, kernel, on) for kernel in kernels for on in range(len(ex.workers))]:
        check()
    return ex.stats().result(60)


def compiled():
    return Path("compiled").read_text().splitlines()


def entries(folder):
    return sorted(Path(folder, "kernels").glob("*.kernel"))


def on_each(ex, function, *args):
    return [ex.call(function, *args, on=on).result(60) for on in range(len(ex.workers))]


def held_compile(ex, kernel):
    """Worker 0 takes the lease. Gives its check, and the ids of its compiler and itself."""
    Path("held").unlink(missing_ok=True)
    Path("hold").touch()
    check = start(ex, kernel, 0)
    eventually(lambda: Path("held").exists() and Path("held").read_text())
    compiler, worker = map(int, Path("held").read_text().split())
    return check, compiler, worker


def faults(ex, on):
    return ex.stats().result(60).workers[on].cache_faults


def actor_pid():
    return ray.get(actor.cache_actor().__ray_call__.remote(lambda _: os.getpid()), timeout=60)


def set_lease(seconds):
    ray.get(
        actor.cache_actor().__ray_call__.remote(lambda cache: setattr(cache, "_lease", seconds)), timeout=60
    )


@functools.cache
def first_job():
    nodes()
    with tr.Executor(8, device="cpu") as ex:
        assert len({worker.node for worker in ex.workers}) == 2
        return run(ex, FIRST), compiled(), cli("second", "export", "bundle").stdout


@in_child
def test_eight_cold_workers_compile_each_kernel_exactly_once():
    stats, log, _ = first_job()
    assert (stats.compiles, stats.cache_hits, stats.cache_faults) == (4, 28, 0)
    assert len(log) == len(set(log)) == 4
    assert [file.name for file in entries("head")] == [file.name for file in entries("second")] != []


def address_once_the_disks_are_cleared():
    first_job()
    cli("head", "clear"), cli("second", "clear")
    return nodes().address


def second_job(address):
    os.environ["TENSORRELAY_CACHE_DIR"] = "elsewhere"
    with tr.Executor(2, device="cpu", address=address, allow_compile=False) as ex:
        return run(ex, FIRST).cache_hits


def test_a_second_job_with_another_folder_compiles_nothing(sandbox, child):
    assert sandbox.child().run(second_job, child.run(address_once_the_disks_are_cleared)) == 8


@in_child
def test_a_fresh_cache_dir_starts_cold_and_adds_no_actor():
    first_job()
    with tr.Executor(1, device="cpu", cache_dir="fresh") as ex:
        assert run(ex, FIRST[:1]).compiles == 1
    assert [each["name"] for each in ray.util.list_named_actors(all_namespaces=True)] == [actor.NAME]


@in_child
def test_a_slow_compile_is_not_repeated_and_holds_up_no_other_op():
    ex, kernel = pair(), next(_fresh)
    set_lease(3)
    before = ex.stats().result(60)
    holder, compiler, _ = held_compile(ex, kernel)
    waiter = start(ex, kernel, 1)
    unrelated = next(_fresh)
    start(ex, unrelated, 1)(), start(ex, unrelated, 0)()
    time.sleep(3.5)
    os.kill(compiler, signal.SIGCONT)
    holder(), waiter()
    set_lease(shared.LEASE_SECONDS)
    after = ex.stats().result(60)
    assert (after.compiles - before.compiles, after.cache_faults - before.cache_faults) == (2, 0)


@in_child
def test_a_holder_that_gets_no_processor_for_some_seconds_keeps_its_lease():
    ex, kernel = pair(), next(_fresh)
    before = ex.stats().result(60)
    holder, compiler, worker = held_compile(ex, kernel)
    os.kill(worker, signal.SIGSTOP)
    waiter = start(ex, kernel, 1)
    time.sleep(4)
    os.kill(worker, signal.SIGCONT), os.kill(compiler, signal.SIGCONT)
    holder(), waiter()
    after = ex.stats().result(60)
    assert (after.compiles - before.compiles, after.cache_faults - before.cache_faults) == (1, 0)


@in_child
def test_an_executor_that_ends_during_a_compile_is_no_fault_for_the_next():
    ex, kernel = pair(), next(_fresh)
    before = faults(ex, 1)
    with contextlib.suppress(ZeroDivisionError), tr.Executor(1, device="cpu") as other:
        _, compiler, _ = held_compile(other, kernel)
        raise ZeroDivisionError
    with contextlib.suppress(ProcessLookupError):
        os.kill(compiler, signal.SIGKILL)
    start(ex, kernel, 1)()
    assert faults(ex, 1) == before


@in_child
def test_a_stalled_compiler_holds_up_neither_its_worker_nor_another():
    ex, kernel = pair(), next(_fresh)
    before, usual = faults(ex, 0), progress.STALL_SECONDS
    ex.call(setattr, progress, "STALL_SECONDS", 1.0, on=0).result(60)
    holder, compiler, _ = held_compile(ex, kernel)
    start(ex, kernel, 1)(), holder()
    ex.call(setattr, progress, "STALL_SECONDS", usual, on=0).result(60)
    os.kill(compiler, signal.SIGKILL)
    assert faults(ex, 0) > before


@in_child
def test_another_worker_takes_over_from_a_holder_that_dies():
    ex, kernel = pair(), next(_fresh)
    before = faults(ex, 1)
    holder, compiler, worker = held_compile(ex, kernel)
    waiter = start(ex, kernel, 1)
    os.kill(worker, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.kill(compiler, signal.SIGKILL)
    waiter()
    with pytest.raises(tr.WorkerLostError):
        holder()
    whole(ex)
    assert faults(ex, 1) == before + 1


@in_child
def test_damaged_entries_cost_only_time():
    nodes()
    with tr.Executor(1, device="cpu", cache_dir="sound") as ex:
        run(ex, FIRST)
    os.rename("sound", "damaged")  # Under another name the actor has no copies.
    truncated, flipped, piped, _ = entries("damaged")
    os.truncate(truncated, 1000)
    data = flipped.read_bytes()
    flipped.write_bytes(data[:900] + bytes([data[900] ^ 4]) + data[901:])
    piped.unlink()
    os.mkfifo(piped)
    Path("damaged/kernels/stray").write_text("x")
    with tr.Executor(1, device="cpu", cache_dir="damaged") as ex:
        stats = run(ex, FIRST)
    assert (stats.compiles, stats.cache_hits, stats.cache_faults) == (3, 1, 3)
    assert "Damaged  0" in cli("damaged", "stats").stdout


def fail_writes(code):
    """Permissions do not bind root, so the error is put in at the system call."""
    mock.patch.stopall()
    if code:
        mock.patch("os.replace", side_effect=OSError(code, os.strerror(code))).start()


@in_child
def test_a_read_only_or_full_disk_costs_not_even_a_second_compile():
    ex = pair()
    for code in errno.EROFS, errno.ENOSPC:
        before = ex.stats().result(60)
        on_each(ex, fail_writes, code)
        after = run(ex, [next(_fresh)])
        on_each(ex, fail_writes, 0)
        assert after.compiles == before.compiles + 1
        assert after.cache_faults > before.cache_faults


@in_child
def test_a_cache_actor_killed_under_a_waiter_is_replaced_and_still_compiles_once():
    ex, kernel = pair(), next(_fresh)
    before, pid = faults(ex, 1), actor_pid()
    holder, compiler, _ = held_compile(ex, kernel)
    waiter = start(ex, kernel, 1)
    ex.call(int, on=1).result(60)
    os.kill(pid, signal.SIGKILL)
    waiter()
    os.kill(compiler, signal.SIGCONT)
    holder()
    assert faults(ex, 1) > before
    assert run(ex, []).compiles + 1 == run(ex, [next(_fresh)]).compiles


@in_child
def test_a_wedged_cache_actor_is_ended():
    ex = pair()
    before, pid = ex.stats().result(60), actor_pid()
    on_each(ex, setattr, actor, "ANSWER_SECONDS", 1.0)
    os.kill(pid, signal.SIGSTOP)
    assert run(ex, [next(_fresh)]).cache_faults > before.cache_faults
    assert actor_pid() != pid
    eventually(lambda: not is_alive(pid))


@in_child
def test_a_cache_actor_that_no_worker_calls_ends_itself():
    pair().close()
    ray.kill(actor.cache_actor())
    with mock.patch.object(actor, "IDLE_SECONDS", 0.5):
        actor.cache_actor()
    eventually(lambda: not ray.util.list_named_actors(all_namespaces=True))


def export():
    assert "Exported 4 kernels" in first_job()[2]


def job_on_a_new_cluster():
    assert "Imported 4 kernels" in cli("new-head", "import", "bundle").stdout
    before = compiled()
    Nodes("new-head", "new-second")
    os.environ["TENSORRELAY_ALLOW_COMPILE"] = "0"
    with tr.Executor(2, device="cpu") as ex:
        assert run(ex, FIRST).cache_hits == 8
        with pytest.raises(tr.CompileError, match="not in the cache"):
            start(ex, ("add", "uint8"), 1)()
    assert compiled() == before
    assert len(entries("new-second")) == 4


def test_a_new_cluster_compiles_nothing_with_a_bundle_on_its_head_alone(sandbox, child):
    child.run(export)
    sandbox.child().run(job_on_a_new_cluster)
