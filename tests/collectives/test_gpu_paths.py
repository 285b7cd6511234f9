"""Data between GPU workers stays on the devices, under the rules of every collective."""

from unittest import mock

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._passes.reshard import builder, tiles
from tests.support import gpu_paths
from tests.support.gates import block, eventually

N = 40_000
CARDS = {"ipc": "aa", "nccl": "ab"}


@pytest.fixture(scope="module", params=["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpus(executors):
    gpu_paths.be_patient(executor := executors("cuda"))
    yield executor
    gpu_paths.steer(executor, CARDS["ipc"])


@pytest.fixture(scope="module", params=CARDS)
def path(request, gpus):
    gpu_paths.steer(gpus, CARDS[request.param])
    return request.param


@pytest.fixture
def ex(gpus, path):
    """Checks that whatever the test has sent went by the path."""

    def counts():
        name, _, sent = gpu_paths.paths(gpus).get((0, 1), (None, "", 0))
        return name, sent, gpus.stats().result(60).sent_bytes

    _, direct, total = counts()
    yield gpus
    gpus.synchronize().result(60)
    name, direct_after, total_after = counts()
    assert (name, direct_after - direct) == (path, total_after - total)
    assert total_after > total


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 1021


@pytest.mark.parametrize("small", [1 << 20, 0], ids=["tree", "ring"])
def test_copies_and_collectives_give_numpys_values_in_any_layout(ex, small):
    host = ramp(N // 100 + (small > 0), 100)
    with mock.patch.object(builder, "SMALL_BYTES", small):
        x = [ex.create_dn_tensor(host * (1 + on), on=on) for on in range(2)]
        ex.all_reduce(x)
        ex.memcpy(x[1][:, ::2], x[0][:, 1::2])
        ex.broadcast(x, root=1)
    expected = 3 * host
    expected[:, ::2] = expected[:, 1::2]
    for each in x:
        np.testing.assert_array_equal(ex.read(each).result(60), expected)


def test_rows_that_go_by_index_stay_on_the_devices(gpus, path):
    def counts():
        by_path = gpu_paths.paths(gpus).get((0, 1), (path, "", 0))
        return by_path[0], by_path[2], gpus.stats().result(60).sent_bytes

    host, picks = ramp(64, 512), np.random.default_rng(0).integers(64, size=64)
    written, added = host.copy(), host.copy()
    written[picks] = host
    np.add.at(added, picks, host)
    # Half of a shard is a round, so a later rank's rows come before some of an earlier one's.
    with mock.patch.object(tiles, "LEAST_TILE_BYTES", host.nbytes // 4 + 128):
        (x, y, z), at, (_, direct, total) = [gpus.shard(host) for _ in range(3)], gpus.shard(picks), counts()
        y[at] = x
        for result, expected in (x[at], host[picks]), (y, written), (tr.scatter_add(z, at, x), added):
            np.testing.assert_array_equal(np.asarray(result), expected)
    strangers = np.count_nonzero(picks // 32 != np.arange(64) // 32)
    assert counts() == (path, direct + 3 * strangers * 2048, total + 3 * strangers * (2048 + 4))

    (_, direct, total), keys = counts(), -ramp(5000, 2).astype(float)
    np.testing.assert_array_equal(np.asarray(tr.sort(gpus.shard(keys), 0)), np.sort(keys, 0))
    _, direct_after, total_after = counts()
    assert direct_after - direct > 0.8 * (total_after - total) > 0


def test_a_captured_step_with_edge_rows_and_a_sum_is_one_launch_and_stops_at_until(ex, request):
    host, launches = ramp(12, 9), []
    u = ex.shard(host)
    with ex.capture() as graph:
        u[1:-1] = u[2:] + u[:-2]
        is_large = u.sum() > 1e9
    steps = 0
    while host.sum() <= 1e9:
        host[1:-1], steps = host[2:] + host[:-2], steps + 1
    assert graph.replay(times=1000, until=is_large).result(60) == steps
    np.testing.assert_array_equal(np.asarray(u), host)
    if "double" in request.node.name:
        for _ in range(2):
            graph.replay(times=30).result(60)
            launches.append(ex.call(_launches, on=1).result(60))
        assert launches[1] - launches[0] == 30


def _launches():
    import cupy

    return cupy.cuda.runtime._gpu.graph_launches


@pytest.mark.parametrize("workers", [1, 2])
def test_other_ops_pass_an_endless_replay_that_runs_on_the_devices(ex, workers):
    counts = [ex.create_dn_tensor(np.zeros(()), on=on) for on in range(workers)]
    with ex.capture() as graph:
        ex.all_reduce(counts, "max")
        counts[0] += 1
        never = counts[0] < 0
    graph.replay(times=2, until=never).result(60)
    endless = graph.replay(times=1 << 40, until=never)
    try:
        for _ in range(2):
            x = [ex.create_dn_tensor(ramp(N), on=on) for on in range(2)]
            ex.all_reduce(x)
            np.testing.assert_array_equal(ex.read(x[0]).result(30), 2 * ramp(N))
    finally:
        endless.cancel()
    with pytest.raises(tr.OpCancelledError):
        endless.result(60)


def test_collectives_that_workers_reach_in_opposite_orders_both_end(ex, gate):
    refs, opens = zip(gate(), gate(), strict=True)
    pairs = [[ex.create_dn_tensor(ramp(N) + at, on=on) for on in range(2)] for at in range(2)]
    for at in range(2):
        ex.call(lambda _: None, pairs[at][at], writes=[pairs[at][at]], after=[refs[at]])
        ex.all_reduce(pairs[at])
    unrelated = [ex.create_dn_tensor(ramp(3), on=on) + 1 for on in range(2)]
    assert [ex.read(each).result(60).tolist() for each in unrelated] == [[1, 2, 3]] * 2
    for release in opens[::-1]:
        release()
    for at, pair in enumerate(pairs):
        np.testing.assert_array_equal(ex.read(pair[0]).result(60), 2 * (ramp(N) + at))


def test_a_peer_that_is_busy_after_its_rank_has_started_holds_up_nothing_here(ex, gate, tmp_path):
    ref, release = gate()
    x = [ex.create_dn_tensor(ramp(N), on=on) for on in range(2)]
    held = ex.call(lambda _: None, x[0], writes=[x[0]], after=[ref])
    ex.all_reduce(x)
    ex.read(ex.create_dn_tensor(ramp(3), on=1) + 1).result(60)
    busy = ex.call(block, tmp_path, on=1)
    eventually((tmp_path / "started").exists)
    release()
    held.result(60)
    for _ in range(3):
        assert ex.read(ex.create_dn_tensor(ramp(3), on=0) + 1).result(60).tolist() == [1, 2, 3]
    (tmp_path / "go").touch()
    busy.result(60)
    np.testing.assert_array_equal(ex.read(x[1]).result(60), 2 * ramp(N))


def test_a_cancelled_collective_writes_nothing_and_the_next_takes_the_same_path(ex, gate):
    ref, release = gate()
    x = [ex.create_dn_tensor(ramp(N), on=on) for on in range(2)]
    held = ex.call(lambda _: None, x[1], writes=[x[1]], after=[ref])
    reduced = ex.all_reduce(x)
    reduced.cancel()
    with pytest.raises(tr.OpCancelledError):
        reduced.result(60)
    release()
    held.result(60)
    for each in x:
        ex.recover(each)
    ex.all_reduce(x)
    np.testing.assert_array_equal(ex.read(x[0]).result(60), 2 * ramp(N))
