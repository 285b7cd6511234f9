"""`ex.map_shards`."""

import numpy as np
import pytest

import tensorrelay as tr
from tests.support.interpreter import interpreted

A = np.arange(20.0).reshape(5, 4)


@pytest.fixture
def three():
    with interpreted(0, 3) as (ex, _):
        yield ex


def test_split_tensors_arrive_in_parts_and_all_else_whole(ex):
    def affine(x, more, scale):
        return (x @ more["w"] + more["b"][0]) * scale

    x, more = ex.shard(A), {"w": ex.replicate(A.T), "b": [ex.create_dn_tensor(A[:, 0], on=1)]}
    for shape in (5, 5), None:
        y = ex.map_shards(affine, x, more, 2, shape=shape)
        assert y.axis == 0
        assert np.array_equal(np.asarray(y), (A @ A.T + A[:, 0]) * 2)


def test_other_splits_are_lined_up_with_the_first(three):
    x, by_columns, backwards = three.shard(A), three.shard(A, 1), three.shard(A[:, 0])[::-1]
    y = three.map_shards(
        lambda a, b, c, d: a + b + c[:, None] + d.T, x, by_columns, backwards, x.T, shape=(5, 4)
    )
    assert np.array_equal(np.asarray(y), 3 * A + A[::-1, :1])


def test_without_a_shape_the_results_decide_and_empty_shards_are_skipped(three):
    x = three.shard(A)
    assert np.asarray(three.map_shards(lambda a: a[a > 5], x)).tolist() == A[A > 5].tolist()
    assert np.asarray(three.map_shards(np.max, x[:3], dtype="int8")).tolist() == [7, 11]
    assert (
        np.asarray(three.map_shards(lambda a: a - a.min(), x[3:], shape=(2, 4))).tolist()
        == [[0, 1, 2, 3]] * 2
    )
    assert np.asarray(three.map_shards(np.isnan, x[:0])).shape == (0, 4)


def test_with_nothing_split_it_runs_once(three):
    y = three.map_shards(lambda a: a + np.random.default_rng().random(), three.replicate(A))
    assert y.axis is None
    assert len({np.asarray(shard).tobytes() for shard in y.shards}) == 1


@pytest.mark.parametrize(
    ("fn", "shape", "error", "message"),
    [
        (np.negative, (4, 4), tr.UsageError, "that of the whole result"),
        (np.negative, (5, 3), tr.OpError, r"fn gave shape \(\d, 4\)"),
        (np.isnan, (5, 4), tr.OpError, "fn gave bool.*Pass dtype="),
        (np.transpose, None, tr.UsageError, "may differ only along axis 0"),
        (np.modf, None, tr.OpError, "one array or number, got tuple"),
        (lambda a: 1 / 0, None, tr.OpError, "ZeroDivisionError"),
    ],
)
def test_a_mistake_is_named_and_counts_as_one_failure(three, fn, shape, error, message):
    with pytest.raises(error, match=message):
        np.asarray(three.map_shards(fn, three.shard(A), shape=shape))
    three.synchronize().result()


def test_a_split_that_cannot_be_lined_up_is_refused(three):
    with pytest.raises(tr.UsageError, match=r"pass it whole, use \.reshard\(None\)"):
        three.map_shards(np.matmul, three.shard(A), three.shard(A[0]))
