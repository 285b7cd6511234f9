import errno
import itertools
import os
import shutil
import signal
import socket
import stat
from functools import partial

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._ops import checkpoint_order
from tensorrelay_workers.files import manifest
from tests.checkpoints.rig import record, state, step_of, strays
from tests.faults.test_interrupts import interrupt
from tests.support.interpreter import interpreted


def poison(ex, tensor):
    ex.call(lambda _: 1 / 0, tensor, writes=[tensor])


def test_a_save_takes_the_values_as_of_its_call(simulation, tmp_path):
    ex, network = simulation
    (gate, resolve), tensors = network.gate(), state(ex, 1)
    tensors["split"] = tensors["split"] + 0  # Pending at the call.
    saved = ex.save(tmp_path, tensors, after=gate)
    for tensor in tensors.values():
        ex.memset(tensor, 9)
    tensors.clear()
    early = ex.restore(tmp_path)
    network.run()
    assert (saved.done(), os.listdir(tmp_path)) == (False, [])
    resolve(None)
    assert step_of(ex, early) == 1


@pytest.mark.parametrize("seed", range(8))
def test_saves_and_restores_of_one_folder_keep_program_order(tmp_path, seed):
    with interpreted(seed, 3) as (ex, network):
        (gate, resolve), restored, last = network.gate(), [], 0
        ex.save(tmp_path, state(ex, 0), after=gate)
        for step in range(1, 6):
            tensors, fate = (
                state(ex, step),
                network.random.choice(["saved", "saved", "poisoned", "cancelled"]),
            )
            if fate == "poisoned":
                poison(ex, tensors["dense"])
            saved = ex.save(tmp_path / ".." / tmp_path.name, tensors)
            if fate == "cancelled":
                saved.cancel()
            last = step if fate == "saved" else last
            restored.append((last, ex.restore(tmp_path)))
            network.run(network.random.randrange(60))
        resolve(None)
        for step, tensors in restored:
            assert step_of(ex, tensors) == step
        network.run()
        assert step_of(ex, ex.restore(tmp_path)) == last
        assert not strays(tmp_path)
    assert not checkpoint_order._QUEUES


@pytest.mark.parametrize("name", ["split", "replicated"])
def test_a_poisoned_shard_or_replica_fails_the_save_and_keeps_the_last(two, tmp_path, name):
    two.save(tmp_path, state(two, 1))
    tensors = state(two, 2)
    two.memset(tensors[name].shards[0], 2)
    poison(two, tensors[name].shards[1])
    saved, other = two.save(tmp_path, {name: tensors[name]}), two.restore(tmp_path)
    for token in (saved, other[name].token):
        with pytest.raises(tr.OpError, match="ZeroDivisionError"):
            token.result()
    assert step_of(two, two.restore(tmp_path)) == 1


@pytest.mark.parametrize("shards_that_fit", [0, 4])
def test_a_full_disk_is_one_failure_and_leaves_no_files(two, tmp_path, monkeypatch, shards_that_fit):
    calls = itertools.count()

    def full(_):
        if next(calls) >= shards_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")

    two.save(tmp_path, state(two, 1)).result()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tr.OpError, match="the disk is full") as caught:
        two.save(tmp_path, state(two, 2)).result()
    assert f"{tmp_path} cannot be written on {socket.gethostname()}" in str(caught.value)
    two.synchronize().result()
    assert not strays(tmp_path)
    assert step_of(two, two.restore(tmp_path)) == 1


def test_a_file_system_that_cannot_sync_a_folder_takes_checkpoints(two, tmp_path, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", files_only)
    two.save(tmp_path, state(two, 1)).result()
    assert step_of(two, two.restore(tmp_path)) == 1


def test_shards_that_the_driver_cannot_see_are_never_committed(two, tmp_path, monkeypatch):
    two.save(tmp_path, state(two, 1)).result()
    commit = manifest.commit

    def elsewhere(folder, save, *rest):
        manifest.remove(folder, save.__eq__)
        commit(folder, save, *rest)

    monkeypatch.setattr(manifest, "commit", elsewhere)
    with pytest.raises(tr.OpError, match="must share the folder"):
        two.save(tmp_path, state(two, 2)).result()
    assert step_of(two, two.restore(tmp_path)) == 1


def test_a_commit_removes_what_earlier_saves_left_and_nothing_of_the_users(two, tmp_path):
    two.save(tmp_path, state(two, 1)).result()
    shard = record(tmp_path)["tensors"][0]["shards"][0]["file"]
    theirs = {"manifest.json", "model.safetensors", "tensorrelay-notes.tmp", f"{shard}.bak", f"my-{shard}"}
    for name in (*theirs, manifest.file_name("0" * 32, 3)):
        (tmp_path / name).touch()
    two.save(tmp_path, {}).result()
    assert (strays(tmp_path), two.restore(tmp_path)) == (theirs, {})


@pytest.mark.parametrize("mishap", ["cancel", 0, 1])
def test_a_cancellation_or_a_death_at_any_step_agrees_with_what_is_on_the_disk(tmp_path, mishap):
    outcomes, error = set(), tr.OpCancelledError if mishap == "cancel" else tr.WorkerLostError
    for steps in itertools.count():
        with interpreted(1, 2) as (ex, network):
            network.flakiness = 0
            ex.save(tmp_path, state(ex, 1)).result()
            saved = ex.save(tmp_path, state(ex, 2))
            network.run(steps)
            if saved.done():
                break
            saved.cancel() if mishap == "cancel" else network.crash(network.workers[mishap], "killed")
            network.run()
            try:
                step = saved.result() or 2
            except error:
                step = 1
            assert step_of(ex, ex.restore(tmp_path)) == step
            assert not strays(tmp_path)
            outcomes.add(step)
    assert outcomes == {1, 2}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("call", ["save", "restore"])
def test_ctrl_c_anywhere_in_a_call_holds_up_no_later_one(simulation, tmp_path, call):
    ex, network = simulation
    old, new = ({"x": ex.shard(np.full(2, step))} for step in (1, 2))
    for at in itertools.count(0, 1 if os.environ.get("TENSORRELAY_TEST_FULL") else 23):
        ex.save(tmp_path, old)
        network.run(at % 2 * 10_000)
        interrupted = interrupt(partial(getattr(ex, call), tmp_path, *[new] * (call == "save")), at)
        assert ex.read(ex.restore(tmp_path)["x"]).result().tolist() in ([1, 1], [2, 2])
        ex.synchronize().result()
        assert not checkpoint_order._QUEUES
        if not interrupted:
            break
    assert at > 100


def test_the_folder_holds_a_whole_checkpoint_at_every_step_of_a_save(two, tmp_path, monkeypatch):
    """A copy of the folder is what killing every process at that moment would leave."""
    folder, calls = tmp_path / "live", []

    def copying(name, real):
        def call(*args):
            shutil.copytree(folder, tmp_path / str(len(calls)))
            calls.append(name)
            return real(*args)

        return call

    two.save(folder, state(two, 1)).result()
    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, copying(name, getattr(os, name)))
        two.save(folder, state(two, 2)).result()
    # Four shards, the manifest and two folders are on the disk before the rename, and it before any removal.
    rehearsal, before = ["replace", "unlink", "unlink"], ["fsync"] * 7
    assert calls == [*rehearsal, *before, "replace", "fsync", *["unlink"] * 4]
    for at in range(len(calls)):
        left = tmp_path / str(at)
        assert step_of(two, two.restore(left)) == (1 if at <= len(rehearsal + before) else 2)
        two.save(left, state(two, 3)).result()
        assert not strays(left)


@pytest.mark.slow
def test_a_killed_worker_fails_the_save_and_its_replacement_restores_the_last(cluster, gate, tmp_path):
    with tr.Executor(2, device="cpu") as ex:
        ex.save(tmp_path, state(ex, 1)).result(60)
        ref, resolve = gate()
        saved = ex.save(tmp_path, {"x": ex.shard(np.ones(4))}, after=ref)
        os.kill(ex.workers[1].pid, signal.SIGKILL)
        with pytest.raises(tr.WorkerLostError):
            saved.result(60)
        assert step_of(ex, ex.restore(tmp_path)) == 1
        resolve(None)
