"""How much an op on split tensors sends between workers, and how much memory it takes."""

import functools
import re
import warnings

import numpy as np
import pytest
import scipy.sparse

import tensorrelay as tr
from tensorrelay._ops import bind, gathers
from tensorrelay._passes.reshard import tiles
from tensorrelay_workers.backends.cpu import blas
from tests.sharded.test_expressions import NUMPY, put
from tests.support.interpreter import interpreted

WORKERS, ROWS, COLUMNS = 4, 256, 64
HOST = np.random.default_rng(0).integers(-99, 99, (ROWS, COLUMNS)).astype(float)
ROW, SHARD = HOST[0].nbytes, HOST.nbytes // WORKERS
SHUFFLE = np.random.default_rng(1).permutation(ROWS)
LIMITS = {
    tiles: {"LEAST_TILE_BYTES": SHARD // 8},
    gathers: {"MOST_ROUND_BYTES": SHARD // 8},
    blas: {"_TILE": ROWS},
}


@pytest.fixture
def four():
    with interpreted(0, WORKERS, limits=LIMITS) as (ex, network):
        network.flakiness = 0
        yield ex


def sent_by(ex, work):
    before = ex.stats().result()
    result = work()
    after = ex.stats().result()
    return result, after.sent_bytes - before.sent_bytes, after.launches - before.launches


def five_point(u):
    u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return u


def nine_point(u):
    shifts = [slice(None, -2), slice(1, -1), slice(2, None)]
    u[1:-1, 1:-1] = sum(u[rows, columns] for rows in shifts for columns in shifts)
    return u


def shifted_sum(x):
    x[1:] += x[:-1]
    return x


EDGES = WORKERS - 1
TRAFFIC = {
    "five-point stencil": (five_point, 2 * EDGES * (ROW - 16)),
    "nine-point stencil": (nine_point, 2 * EDGES * ROW),
    "stencil after arithmetic": (lambda u: five_point(u * 0.5), 2 * EDGES * (ROW - 16)),
    "shifted sum": (shifted_sum, EDGES * ROW),
    "difference": (lambda x: x[1:] - x[:-1], EDGES * ROW),
    "a row from all": (lambda x: x - x[0], EDGES * ROW),
    "two rows": (lambda x: x[0] + x[-1], ROW),
    "reversed": (lambda x: x[::-1] * 2, 0),
    "host mask": (lambda x: x[SHUFFLE % 3 == 0], 0),
    "roll": (lambda x: np.roll(x, 1, 0), WORKERS * ROW),
    "transposed": (lambda x: x[::4] + x[::4].T, SHARD * EDGES // WORKERS),
}


@pytest.mark.parametrize("name", TRAFFIC)
def test_only_the_elements_that_are_elsewhere_travel(four, name):
    (work, expected), x = TRAFFIC[name], four.shard(HOST)
    result, sent, _ = sent_by(four, lambda: work(x))
    np.testing.assert_array_equal(np.asarray(result), work(HOST.copy()))
    assert sent == expected


def test_a_stencil_step_is_one_launch_a_worker(four):
    u = four.shard(HOST)
    assert sent_by(four, lambda: five_point(u))[2] == WORKERS


ROUTED = {
    "shuffle": (lambda xp, x, at: x[at], ROWS),
    "inverse shuffle": (lambda xp, x, at: put(xp.zeros_like(x), at, x), ROWS),
    "scatter add": (lambda xp, x, at: xp.scatter_add(xp.zeros_like(x), at // 2, x), ROWS),
    "a few rows": (lambda xp, x, at: put(x, [0, 9, -1], 1), 0),
    "elements": (lambda xp, x, at: put(x, (at, at % COLUMNS), x[:, 0]), ROWS // COLUMNS),
}


@pytest.mark.parametrize("name", ROUTED)
@pytest.mark.parametrize("place", [np.asarray, tr.Executor.shard], ids=["host", "split"])
def test_an_index_moves_each_row_at_most_once_and_leaves_the_result_split(four, name, place):
    (work, rows), x = ROUTED[name], four.shard(HOST)
    at = SHUFFLE if place is np.asarray else four.shard(SHUFFLE)
    result, sent, _ = sent_by(four, lambda: work(tr, x, at))
    np.testing.assert_array_equal(np.asarray(result), work(NUMPY, HOST.copy(), SHUFFLE))
    assert result.axis == 0
    assert sent <= rows * ROW + 16 * ROWS


@pytest.mark.parametrize("place", [np.asarray, tr.Executor.shard], ids=["host", "split"])
@pytest.mark.parametrize("take", [tr.take, tr.take_along_axis])
def test_a_flat_index_moves_only_its_elements(four, place, take):
    x, picks = four.shard(HOST, 1), np.int16([5, -1, 700, -HOST.size, 63, 64, 9999])
    at = picks if place is np.asarray else four.shard(picks)
    result, sent, _ = sent_by(four, lambda: take(x, at, axis=None))
    np.testing.assert_array_equal(np.asarray(result), HOST.take(picks))
    assert sent <= 12 * len(picks)


@pytest.mark.parametrize("axis", [0, 1])
def test_host_values_go_through_host_indices_straight_to_their_owners(four, axis):
    x, expected, mask = four.shard(HOST, axis), HOST.copy(), HOST % 3 == 0
    repeats = (SHUFFLE // 2, SHUFFLE // 2 % COLUMNS)
    for key, value in (mask, 1), (mask, np.arange(mask.sum())), (repeats, np.arange(ROWS)):
        assert sent_by(four, functools.partial(put, x, key, value))[1] == 0
        np.testing.assert_array_equal(np.asarray(x), put(expected, key, value))


def test_a_small_table_travels_in_place_of_its_many_rows(four):
    labels, table = np.arange(ROWS) % WORKERS, HOST[:WORKERS]
    x, at, small = four.shard(HOST), four.shard(labels), four.shard(table)
    rows, sent, _ = sent_by(four, lambda: small[at])
    np.testing.assert_array_equal(np.asarray(rows), table[labels])
    assert sent == EDGES * table.nbytes
    assert sent_by(four, lambda: tr.scatter_add(small, at, x))[1] == 2 * EDGES * table.nbytes
    np.testing.assert_array_equal(np.asarray(small), NUMPY.scatter_add(table.copy(), labels, HOST))


def test_a_few_rows_travel_in_place_of_a_large_replicated_table(four):
    table, at, rows = four.replicate(HOST), four.shard(SHUFFLE[:WORKERS]), four.shard(HOST[:WORKERS])
    assert sent_by(four, lambda: tr.scatter_add(table, at, rows))[1] == EDGES * WORKERS * (ROW + 8)
    expected = NUMPY.scatter_add(HOST.copy(), SHUFFLE[:WORKERS], HOST[:WORKERS])
    for copy in table.shards:
        np.testing.assert_array_equal(np.asarray(copy), expected)


@pytest.mark.parametrize("distinct", [1, 2, 10**6])
@pytest.mark.parametrize("op", ["sort", "argsort"])
def test_a_sort_gives_each_worker_its_share_however_many_keys_are_equal(op, distinct):
    keys = np.random.default_rng(0).integers(distinct, size=40_000)
    keys[::7] = distinct
    with interpreted(0, WORKERS, memory_limit=int(5.2 * keys.nbytes / WORKERS)) as (ex, _):
        result, sent, _ = sent_by(ex, lambda: getattr(tr, op)(ex.shard(keys)))
        np.testing.assert_array_equal(np.asarray(result), getattr(np, op)(keys, stable=True))
        assert [shard.size for shard in result.shards] == [10_000] * WORKERS
        assert sent < keys.nbytes * (2.2 if op == "argsort" else 1.2)


LEAN = {
    "softmax": (lambda xp, x: xp.softmax(x / 99, 0), 2),
    "cumulative sum": (lambda xp, x: xp.cumulative_sum(x, axis=0), 2),
    "std": (lambda xp, x: (x * x).std(), 1),
    "argmax": (lambda xp, x: (x * x).argmax(), 1),
    "vecdot": (lambda xp, x: xp.vecdot(x, x, axis=0), 1),
    "reversed sum": (lambda xp, x: x + x[::-1], 2),
    "shuffle": (lambda xp, x: x[SHUFFLE], 2),
    "a few rows": (lambda xp, x: put(x, [0, 9, -1], 1), 1),
    "stencil": (lambda xp, x: x[2:] + x[:-2], 2),
    "square": (lambda xp, x: x.reshape(128, 128) @ x.reshape(128, 128), 2),
    "square of the transpose": (lambda xp, x: x.reshape(128, 128).T @ x.reshape(128, 128).T, 2),
    "lagged product": (lambda xp, x: x.reshape(-1)[1:] @ x.reshape(-1)[:-1], 1),
    "reversed product": (lambda xp, x: x.reshape(-1) @ x.reshape(-1)[::-1], 1),
    "vecdot with a host array": (lambda xp, x: xp.vecdot(HOST, x, axis=0), 2),
    "sum with the transpose": (lambda xp, x: x.reshape(128, 128) + x.reshape(128, 128).T, 2),
}


@pytest.mark.parametrize("name", LEAN)
def test_an_op_needs_the_shards_of_its_operands_and_result_and_little_more(name):
    work, shards = LEAN[name]
    with interpreted(0, WORKERS, limits=LIMITS, memory_limit=shards * SHARD + SHARD // 2) as (ex, _):
        x = ex.shard(HOST)
        result = work(tr, x)
        np.testing.assert_allclose(np.asarray(result), work(NUMPY, HOST.copy()))
        ex.synchronize().result()


def test_a_product_with_a_large_host_array_splits_it(monkeypatch):
    monkeypatch.setattr(bind, "LARGE_BYTES", SHARD)
    square = HOST.reshape(128, 128)
    with interpreted(0, WORKERS, limits=LIMITS, memory_limit=3 * SHARD + SHARD // 2) as (ex, _):
        x = ex.shard(square)
        np.testing.assert_array_equal(np.asarray(x @ square), square @ square)
        np.testing.assert_array_equal(np.asarray(square @ x), square @ square)
        np.testing.assert_array_equal(np.asarray(tr.vecdot(x, square)), np.vecdot(square, square))


def test_a_dense_operand_does_not_enlarge_the_tiles_of_other_workers():
    with interpreted(0, WORKERS, limits=LIMITS, memory_limit=6 * SHARD + SHARD // 4) as (ex, _):
        x, whole, ballast = ex.shard(HOST), ex.create_dn_tensor(HOST), ex.zeros(HOST.shape, on=1)
        np.testing.assert_array_equal(np.asarray(x + whole), 2 * HOST)
        assert not np.asarray(ballast).any()


def test_a_result_that_nobody_holds_does_not_fail_after_the_answer():
    with interpreted(0, WORKERS, memory_limit=2 * SHARD + SHARD // 2) as (ex, _):
        x = ex.shard(HOST)
        total = float(tr.softmax(x, axis=0).sum())
        assert total == pytest.approx(COLUMNS)
        ex.synchronize().result()


GATHERING = {
    "operator": lambda ex, x: x[:, None, :] + ex.create_dn_tensor(HOST[:8]),
    "assignment": lambda ex, x: put(ex.replicate(HOST), ..., x),
    "tensor_op": lambda ex, x: ex.tensor_op("add", x, x, ex.create_dn_tensor(HOST)),
    "outer product of rows": lambda ex, x: x[0][:, None, None] * x[1, :8, None] * x[2, :16],
    "matrix product of rows": lambda ex, x: x.reshape(64, -1)[0][:, None] @ x.reshape(64, -1)[1][None],
    "repeated row": lambda ex, x: tr.broadcast_to(x[:1], x.shape) * 2,
    "reduction": lambda ex, x: x.reshape(WORKERS, -1).sum(axis=0),
    "softmax": lambda ex, x: tr.softmax(x.reshape(WORKERS, -1), 0),
    "cumulative sum": lambda ex, x: tr.cumulative_sum(x.reshape(WORKERS, -1), axis=0),
    "product": lambda ex, x: x.T @ x,
    "topk": lambda ex, x: ex.topk(x, 8, axis=0),
    "bincount": lambda ex, x: tr.bincount(ex.shard(SHUFFLE), minlength=HOST.size),
    "sparse product": lambda ex, x: ex.shard(scipy.sparse.csr_array(np.ones((WORKERS, ROWS)))) @ x,
}


@pytest.mark.parametrize("name", GATHERING)
def test_a_large_gather_warns_once_at_the_users_line(four, name, monkeypatch):
    monkeypatch.setattr(bind, "LARGE_BYTES", 8 * ROW - 1)
    x = four.shard(HOST)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            GATHERING[name](four, x)
    (warning,) = caught
    assert warning.category is tr.PerformanceWarning
    assert re.search(r"tests/sharded/test_\w+\.py$", warning.filename)


@pytest.mark.filterwarnings("error")
def test_a_move_that_was_asked_for_or_goes_in_panels_gives_no_warning(four, monkeypatch):
    monkeypatch.setattr(bind, "LARGE_BYTES", SHARD)
    x = four.shard(HOST).reshape(128, 128)
    for result in x.reshard(None), x.to(1), x.reshard(1):
        np.testing.assert_array_equal(np.asarray(result), HOST.reshape(128, 128))
    product, sent, _ = sent_by(four, lambda: x @ x)
    assert (product.axis, sent) == (0, EDGES * HOST.nbytes)


def test_a_traces_summary_lists_the_moves_by_line(cpu_ex, tmp_path):
    x = cpu_ex.shard(HOST)
    with cpu_ex.trace(tmp_path / "trace.json") as trace:
        mirrored = x + x[::-1]
        centred = mirrored - x[0]
        centred.token.result()
    moves = trace.summary.partition("between workers:\n")[2]
    assert re.match(r" +128\.0 KiB  add at .*test_traffic.py:\d+\n +512 B  subtract at ", moves)
