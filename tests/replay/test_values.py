"""What a replay computes, on real workers."""

import numpy as np
import pytest
import scipy.sparse

import tensorrelay as tr

RANDOM = np.random.default_rng(0)


def test_a_capture_runs_nothing_and_a_replay_runs_every_iteration(ex):
    x, one = ex.zeros(256, dtype="float32"), ex.ones(256, dtype="float32")
    with ex.capture() as graph:
        ex.tensor_op("add", x, one, x, alpha_2=2)
    assert not np.asarray(x).any()
    assert graph.replay().result() == 1
    assert graph.replay(times=999).result() == 999
    assert graph.replay(times=0).result() == 0
    np.testing.assert_array_equal(x, np.full(256, 2000))


def test_new_inputs_are_written_into_the_captured_tensors(ex):
    host = RANDOM.normal(size=(8, 8))
    w, x = ex.create_dn_tensor(host), ex.zeros((8, 8))
    with ex.capture() as graph:
        # A library call between two runs of kernels, and a host operand, which is frozen.
        y = tr.sort((x + 1) @ w, axis=0).sum(axis=1) * np.arange(8.0)
    for given in RANDOM.normal(size=(2, 8, 8)):
        ex.memcpy(x, given)
        graph.replay()
        np.testing.assert_allclose(y, np.sort((given + 1) @ host, axis=0).sum(axis=1) * np.arange(8))


@pytest.mark.parametrize("size", [3, 300_000])
def test_copies_and_collectives_are_replayed(ex, size):
    a, b = ex.arange(size, dtype="int32"), ex.zeros(size, dtype="int32", on=1)
    one = ex.ones(size, dtype="int32", on=1)
    with ex.capture() as graph:
        ex.tensor_op("add", a.to(1), one, b)
        ex.all_reduce([a, b])
    graph.replay(times=5)
    np.testing.assert_array_equal(a, (np.arange(size) + 1) * 32 - 1)
    np.testing.assert_array_equal(b, a)


def test_until_stops_every_worker_after_the_iteration_that_sets_it(ex):
    here, there = ex.zeros((), dtype="int32"), ex.zeros((), dtype="int32", on=1)
    with ex.capture() as graph:
        here += 1
        there += 1
        enough = there >= 7
    assert graph.replay(times=1000, until=enough).result() == 7
    assert graph.replay(times=1000, until=enough).result() == 1
    assert (int(here), int(there)) == (8, 8)


def test_a_stencil_exchanges_its_halo_in_every_iteration_whatever_came_before(cpu_ex):
    host = RANDOM.normal(size=40)
    u = cpu_ex.shard(host, halo=1)

    def smooth(x):
        x[1:-1] = (x[:-2] + x[2:]) / 2

    _ = np.asarray(u[:-2] + u[2:])  # The halo is fresh when the capture starts.
    with cpu_ex.capture() as graph:
        smooth(u)
    smooth(u)
    graph.replay(times=10)
    smooth(u)
    for _ in range(12):
        smooth(host)
    np.testing.assert_allclose(u, host)


def test_a_transposed_product_sees_values_that_change_between_replays(cpu_ex):
    host = scipy.sparse.random_array((6, 5), density=0.5, rng=1, format="csr")
    a, x, y = cpu_ex.create_sp_mat(host), cpu_ex.ones(6), cpu_ex.zeros(5)
    with cpu_ex.capture() as graph:
        cpu_ex.spmv(a, x, y, transpose_a=True)
    cpu_ex.sddmm(cpu_ex.ones((6, 2)), cpu_ex.ones((2, 5)), a)
    graph.replay()
    np.testing.assert_allclose(y, 2 * (host != 0).sum(axis=0))


def test_a_sparse_matrix_that_is_made_in_the_capture_can_be_transposed(cpu_ex):
    host = scipy.sparse.random_array((6, 5), density=0.5, rng=1, format="csr")
    x, y = cpu_ex.ones(6), cpu_ex.zeros(5)
    with cpu_ex.capture() as graph:
        cpu_ex.spmv(cpu_ex.create_sp_mat(host), x, y, transpose_a=True)
    graph.replay(times=2)
    np.testing.assert_allclose(y, host.sum(axis=0))


def test_a_seeded_draw_is_the_same_in_every_iteration(cpu_ex):
    total = cpu_ex.zeros(4)
    with cpu_ex.capture() as graph:
        total += cpu_ex.random.uniform(size=4, seed=1)
    graph.replay(times=2)
    np.testing.assert_array_equal(total, 2 * np.asarray(cpu_ex.random.uniform(size=4, seed=1)))


def test_a_cancelled_replay_stops_all_workers_after_the_same_iteration(cpu_ex):
    counts = [cpu_ex.zeros((), dtype="int64", on=worker) for worker in range(2)]
    with cpu_ex.capture() as graph:
        for count in counts:
            count += 1
    graph.replay().result()
    token = graph.replay(times=1 << 60)
    # Ops that share nothing with it go on meanwhile.
    assert all(int(cpu_ex.ones((), on=worker)) == 1 for worker in range(2))
    token.cancel()
    with pytest.raises(tr.OpCancelledError, match=r"after [\d,]+ iterations") as caught:
        token.result(timeout=60)
    with pytest.raises(tr.OpCancelledError):
        int(counts[0])
    for count in counts:
        cpu_ex.recover(count)
        assert f"after {int(count) - 1:,} iterations" in str(caught.value)


def test_a_failure_in_a_later_iteration_names_the_captured_line_and_poisons_what_the_graph_writes(cpu_ex):
    at, table = cpu_ex.zeros(1, dtype="int64"), cpu_ex.arange(4)
    elsewhere = cpu_ex.zeros(1, dtype="int64", on=1)
    with cpu_ex.capture() as graph:
        picked = table[at]
        at += 1
        elsewhere += 1
    with pytest.raises(tr.OpError, match=r"(?s)in replay at .*captured as indexing at .*test_values.py"):
        graph.replay(times=10).result()
    for tensor in at, picked, elsewhere:
        with pytest.raises(tr.OpError):
            np.asarray(tensor)
    np.testing.assert_array_equal(table, np.arange(4))
    for tensor in at, elsewhere:
        cpu_ex.memset(tensor, 0)
    graph.replay(times=4)
    assert (int(picked), int(elsewhere)) == (3, 4)
