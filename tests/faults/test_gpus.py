"""Simulated GPUs: rows that go by index stay on the devices, whatever goes wrong at whichever moment."""

import contextlib
import gc
import logging
import random

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._ops import gathers
from tensorrelay._passes.reshard import builder
from tensorrelay_workers.runtime import direct, meeting
from tests.faults import invariants, resharding
from tests.sharded.test_expressions import NUMPY, put
from tests.support.interpreter import interpreted
from tests.support.values import examples

WORKERS, ROWS = 3, 24
HOST = np.random.default_rng(0).standard_normal((ROWS, 32))
SHUFFLE = np.random.default_rng(1).permutation(ROWS)
PICKS = {"shuffled": SHUFFLE, "all of one worker": SHUFFLE % 3, "repeated": SHUFFLE // 2 * 2}
LIMITS = {
    builder: {"HOST_BYTES": 0},
    gathers: {"MOST_ROUND_BYTES": 160},  # Two rounds of four rows each.
    direct: {"MESSAGE_BYTES": 300},
}
PATIENT = {meeting: {"VOTE_SECONDS": 5}}
ROUTED = {
    "gather": lambda xp, x, y, at: x[at],
    "scatter": lambda xp, x, y, at: put(y, at, x),
    "scatter_add": lambda xp, x, y, at: xp.scatter_add(y, at, x),
    "sort": lambda xp, x, y, at: xp.sort(x.reshape(-1)),
    "argsort of strided lines": lambda xp, x, y, at: xp.argsort(x.reshape(-1, 2), axis=0),
}
each_op = pytest.mark.parametrize("name", ROUTED)


@contextlib.contextmanager
def on_gpus(seed, limits=None, cards="abc", **options):
    """With the path open. Nothing may be left behind at the end."""
    with interpreted(seed, WORKERS, limits=LIMITS | (limits or {}), cards=cards, **options) as (ex, network):
        np.asarray(ex.shard(HOST[:3, :3]).reshard(1))
        yield ex, network
        ex.stats()
        network.run()


def operands(ex, picks=SHUFFLE):
    tensors = [ex.shard(each) for each in (HOST, -HOST, picks)]
    ex.synchronize().result()
    return tensors


def expected(name, picks=SHUFFLE):
    return ROUTED[name](NUMPY, HOST, -HOST, picks)


def sent(network):
    """By the devices, and through the hosts."""
    workers = [process.worker for process in network.workers]
    by_devices = sum(path["sent_bytes"] for each in workers for path in each.figures()["gpu_paths"])
    return np.array([by_devices, sum(each.mailbox.sent_bytes for each in workers) - by_devices])


@each_op
def test_only_indices_and_samples_pass_the_hosts_and_late_ranks_get_the_same_bits(name):
    results = []
    for limits in PATIENT, {meeting: {"VOTE_SECONDS": 0}}:
        with on_gpus(0, limits, checked=False) as (ex, network):
            for picks in [SHUFFLE] if "sort" in name else PICKS.values():
                tensors, before = operands(ex, picks), sent(network)
                results.append(np.asarray(ROUTED[name](tr, *tensors)))
                np.testing.assert_allclose(results[-1], expected(name, picks))
                by_devices, by_hosts = sent(network) - before
                if limits is not PATIENT:
                    assert not by_devices
                elif "sort" in name:  # The samples of so few keys are most of them.
                    assert by_devices > HOST.nbytes // 2
                else:
                    owners = picks // (ROWS // WORKERS)
                    strangers = np.count_nonzero(owners != np.arange(ROWS) // (ROWS // WORKERS))
                    assert (by_devices, by_hosts) == (strangers * HOST[0].nbytes, strangers * 4)
    np.testing.assert_array_equal(*np.split(np.array(results), 2))


def test_a_replay_keeps_its_rows_on_the_devices():
    with on_gpus(0, PATIENT, checked=False) as (ex, network):
        (x, _, at), before = operands(ex), sent(network)
        with ex.capture() as graph:
            x[...] = x[at]
        graph.replay(3).result()
        np.testing.assert_array_equal(np.asarray(x), HOST[SHUFFLE][SHUFFLE][SHUFFLE])
        by_devices, by_hosts = sent(network) - before
        assert by_devices == by_hosts // 4 * HOST[0].nbytes > 0


def test_a_bad_index_in_the_last_round_fails_before_any_row_has_moved():
    with on_gpus(0) as (ex, network):
        (x, y, at), before = operands(ex, np.append(SHUFFLE[1:], ROWS)), sent(network)
        y[at] = x
        with pytest.raises(tr.OpError, match="out of range"):
            np.asarray(y)
        ex.recover(y)
        np.testing.assert_array_equal(np.asarray(y), -HOST)
        assert not (sent(network) - before).any()


@pytest.mark.parametrize(
    ("channels", "path", "why"), [("one node", "ipc", "only some"), ("many nodes", "host", "several nodes")]
)
def test_workers_of_which_only_some_share_a_card_use_ipc_if_they_are_on_one_node(channels, path, why):
    with on_gpus(0, PATIENT, "aab", channels=channels, checked=False) as (ex, network):
        x, _, at = operands(ex)
        np.testing.assert_array_equal(np.asarray(x[at]), HOST[SHUFFLE])
        (found,) = network.workers[0].worker.figures()["gpu_paths"]
        assert (found["path"], why in found["why"], found["sent_bytes"] > 0) == (path, True, path != "host")


def _kill(ex, network, chance, name, result, y):
    network.crash(chance.choice(network.workers), "killed")
    network.run()
    if (failure := result.token._failure) is None:
        return
    assert failure.error is tr.WorkerLostError
    assert not any(process.gpu.stream or process.gpu.jobs for process in network.workers)
    if all(queue.peer for queue in ex._stream.client.pool.queues):
        with contextlib.suppress(tr.WorkerLostError):  # The loss may not have been reported yet.
            ex.synchronize().result()
        np.testing.assert_allclose(np.asarray(ROUTED[name](tr, *operands(ex))), expected(name))


def _cancel(ex, network, chance, name, result, y):
    result.token.cancel()
    network.run()
    if (failure := result.token._failure) is None:
        np.testing.assert_allclose(np.asarray(result), expected(name))
    else:
        assert failure.error is tr.OpCancelledError
        ex.recover(y)
        np.testing.assert_array_equal(np.asarray(y), -HOST)


def _delay(ex, network, chance, name, result, y):
    """Any but the leader, which is busy with nothing else while the others wait for its decision."""
    late, other = chance.sample(network.workers[1:], 2)
    late.asleep_until = network.now + 30
    for process in network.workers[0], other:
        assert ex.read(ex.create_dn_tensor(np.ones(2), on=process.worker.mailbox.index) + 1).result()[0] == 2
    assert network.now < late.asleep_until, "an unrelated op has waited for the late rank"
    np.testing.assert_allclose(np.asarray(result), expected(name))


FAULTS = {"death": _kill, "cancellation": _cancel, "lateness": _delay}


def run_fault(seed, name, fault):
    """The seed picks the moment. An op takes a few hundred events."""
    chance = random.Random(f"{seed} {name} {fault}")
    with on_gpus(seed, checked=False) as (ex, network):
        tensors = operands(ex)
        result = ROUTED[name](tr, *tensors)
        token = result.token
        network.run(chance.randrange(15 if fault == "cancellation" else 300))
        FAULTS[fault](ex, network, chance, name, result, tensors[1])
        assert token.done()
        del tensors, result, token
        gc.collect(0)
        ex.stats()
        network.run()
        invariants.check_nothing_is_left(ex._stream, network)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("seed", examples(10, 500))
def test_a_fault_at_any_moment_leaves_no_stream_waiting_and_no_wrong_value(seed, fault, caplog):
    caplog.set_level(logging.CRITICAL)
    run_fault(seed, [*ROUTED][seed % len(ROUTED)], fault)


@pytest.mark.parametrize("seed", examples(2, 300))
def test_a_schedule_of_array_code_ends_with_numpys_values_or_a_documented_error(seed):
    resharding.run_schedule(seed, cards="abcde")
