"""More than two GPU workers, a path that fails, and a death in the middle of a transfer."""

import logging
import os
import signal
import sys
import time
from unittest import mock

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tensorrelay._cluster import connection
from tensorrelay._cluster.survey import Survey
from tensorrelay._passes.reshard import builder
from tensorrelay.cli._status import gpu_paths as sentences
from tests.support import gpu_paths
from tests.support.gates import eventually
from tests.support.sandbox import Sandbox

pytestmark = pytest.mark.slow

WORKERS = 3
EVERYONE = (0, 1, 2)
CARDS = {"ipc": "aaa", "nccl": "abc"}
_kept = []


@pytest.fixture(scope="module")
def child():
    with Sandbox() as sandbox:
        yield sandbox.child()


def executor():
    if not _kept:
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        hook = {"worker_process_setup_hook": "tests.support.cuda.install"}
        with connection.quiet():
            ray.init(
                address="local",
                num_gpus=1,
                include_dashboard=False,
                logging_level=logging.ERROR,
                runtime_env=hook,
            )
        _kept.append(tr.Executor(WORKERS, device="cuda"))
        builder.HOST_BYTES = 0
    gpu_paths.be_patient(_kept[0])
    return _kept[0]


def reduce(ex, length=50):
    x = [ex.create_dn_tensor(np.arange(length) * (1.0 + on), on=on) for on in range(WORKERS)]
    ex.all_reduce(x)
    for each in x:
        np.testing.assert_array_equal(ex.read(each).result(60), np.arange(length) * 6.0)


def compute(path):
    gpu_paths.steer(ex := executor(), {**CARDS, "ipc": "aab"}[path])  # IPC both within a card and across two.
    before, host = ex.stats().result(60).sent_bytes, np.arange(77.0).reshape(7, 11)
    for small in 1 << 20, 0:
        with mock.patch.object(builder, "SMALL_BYTES", small):
            reduce(ex, 50 + bool(small))
            host = host[: 7 - bool(small)]
            x = ex.shard(host)
            np.testing.assert_array_equal(np.asarray(x.reshard(1)), host)
            np.testing.assert_array_equal(np.asarray(x.reshard(None).shards[2]), host)
    found = gpu_paths.paths(ex).values()
    assert {name for name, *_ in found} == {path}
    assert sum(sent for *_, sent in found) == ex.stats().result(60).sent_bytes - before


@pytest.mark.parametrize("path", CARDS)
def test_trees_rings_and_exchanges_of_three_stay_on_the_devices(child, path):
    child.run(compute, path)


def fall_back():
    gpu_paths.steer(ex := executor(), CARDS["ipc"])
    with gpu_paths.always_late(ex) as communicators:
        reduce(ex)
    assert communicators == [0] * WORKERS

    def fail(*_):
        from tests.support.cuda.native import Status

        raise Status(2)

    gpu_paths.steer(ex, CARDS["nccl"])
    ex.call(lambda: setattr(sys.modules["cupy"]._libraries["nccl"], "ncclGetUniqueId", fail), on=0)
    reduce(ex)
    survey = Survey(ray.get_runtime_context().gcs_address)
    said = "GPU workers 0+1+2 use host memory: NCCL failed on worker 0: NCCL says that a system call failed"
    eventually(lambda: said in "".join(sentences(survey.executors()[0])))
    ex.call(lambda: delattr(sys.modules["cupy"]._libraries["nccl"], "ncclGetUniqueId"), on=0).result(60)


def test_workers_with_no_sound_path_go_through_the_host_and_status_says_why(child):
    child.run(fall_back)


def die(path):
    gpu_paths.steer(ex := executor(), CARDS[path])
    x = [ex.create_dn_tensor(np.ones(50), on=on) for on in range(WORKERS)]
    with ex.capture() as graph:
        ex.all_reduce(x, "max")
    graph.replay(times=3).result(60)
    endless, pid = graph.replay(times=1 << 40), ex.workers[2].pid
    time.sleep(0.1)
    os.kill(pid, signal.SIGSTOP)
    time.sleep(0.1)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(tr.WorkerLostError):
        endless.result(60)
    for on in range(WORKERS):
        assert ex.read(ex.create_dn_tensor(np.ones(50), on=on) * 2).result(60).sum() == 100
    gpu_paths.steer(executor(), CARDS[path])
    reduce(ex)
    assert gpu_paths.paths(ex)[EVERYONE][0] == path


@pytest.mark.parametrize("path", CARDS)
def test_a_death_leaves_no_stream_waiting_and_the_replacement_joins_a_new_communicator(child, path):
    child.run(die, path)
