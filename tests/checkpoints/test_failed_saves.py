"""A save that does not commit says so, and leaves the folder as it found it."""

import errno
import itertools
import os

import pytest

import tensorrelay as tr
from tests.checkpoints.rig import state, step_of, strays
from tests.support.interpreter import interpreted


def error(code):
    return OSError(code, os.strerror(code))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP])
def test_a_folder_that_refuses_renames_is_refused_before_any_shard(simulation, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise error(code)

    ex, network = simulation
    ex.save(tmp_path, state(ex, 1)).result()
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(tr.UsageError, match=f"save: {tmp_path} .*rename.*{os.strerror(code)}"):
        ex.save(tmp_path, state(ex, 2))
    network.run()
    assert not strays(tmp_path)
    assert step_of(ex, ex.restore(tmp_path)) == 1


@pytest.mark.parametrize("takes_effect", [False, True])
@pytest.mark.parametrize("name", ["open", "fsync", "replace"])
def test_an_error_at_any_step_leaves_one_whole_checkpoint(two, tmp_path, monkeypatch, name, takes_effect):
    """On NFS, a call that is reported as failed may have happened."""
    real = getattr(os, name)

    def faulty(*args):
        if next(countdown):
            return real(*args)
        if takes_effect and name != "open":
            real(*args)
        raise error(errno.EIO)

    for at in itertools.count():
        two.save(tmp_path, state(two, 1)).result()
        saved, countdown = two.save(tmp_path, state(two, 2)), itertools.count(at, -1)
        with monkeypatch.context() as patch:
            patch.setattr(os, name, faulty)
            try:
                saved.result()
                break
            except tr.OpError:
                two.synchronize().result()
        # Until the new one is surely on the disk, the old shards are the fallback.
        assert step_of(two, two.restore(tmp_path)) == 2 or not strays(tmp_path)
    assert at > 0


def test_a_save_that_an_error_cuts_short_is_reported(tmp_path, caplog):
    with interpreted(0, 2) as (ex, _), pytest.raises(ZeroDivisionError), ex:
        _ = ex.save(tmp_path, state(ex, 1)), 1 / 0
    assert f"save at {__file__}" in caplog.text
    assert f"was abandoned, and left no new checkpoint in {tmp_path}" in caplog.text


@pytest.mark.parametrize("cause", ["cancelled", "ZeroDivisionError"])
def test_a_save_of_a_poisoned_tensor_is_reported_though_its_cause_is_old_news(two, tmp_path, caplog, cause):
    x = two.create_dn_tensor([1.0])
    write = two.call(lambda _: 1 / 0, x, writes=[x])
    if cause == "cancelled":
        write.cancel()
    with pytest.raises(tr.Error):
        write.result()
    two.save(tmp_path, {"x": x})
    two.synchronize().result()
    assert "was abandoned" in caplog.text
    assert cause in caplog.text


def test_a_save_that_commits_or_that_its_caller_cancels_is_not_reported(two, tmp_path, caplog):
    two.save(tmp_path, state(two, 1))
    two.save(tmp_path, state(two, 2)).cancel()
    two.synchronize().result()
    assert not caplog.text


def test_a_workers_full_disk_is_told_without_a_traceback(cpu_ex, tmp_path):
    def fill_the_disk():
        real = os.fsync

        def full(_):
            os.fsync = real
            raise OSError(errno.ENOSPC, "No space left on device")

        os.fsync = full

    with pytest.raises(tr.OpError, match=f"^{tmp_path} cannot be written on .*: the disk is full") as caught:
        cpu_ex.save(tmp_path, {"x": cpu_ex.ones(3)}, after=cpu_ex.call(fill_the_disk)).result(60)
    assert cpu_ex.workers[0].node in str(caught.value)
    assert "Traceback" not in str(caught.value)
