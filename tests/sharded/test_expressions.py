"""The same text gives NumPy's result whatever the number of workers and the split."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._passes.reshard import tiles
from tensorrelay_workers.protocol.fused import REDUCTIONS
from tests.support.array_programs import unevenly
from tests.support.values import assert_close, awkward, examples

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def softmax(x, axis):
    grown = np.exp(x - x.max(axis, keepdims=True))
    return grown / grown.sum(axis, keepdims=True)


NUMPY = SimpleNamespace(**vars(np), softmax=softmax, scatter_add=lambda *args: np.add.at(*args) or args[0])


def put(x, key, value):
    x[key] = value
    return x


def accumulate(x, y):
    x += y
    x[1:3] *= 2
    return x


PICKS = np.array([[4, -1], [0, 4]])
FORMULAS = {
    "elementwise": lambda xp, x: xp.where(x > 0, x * x, np.arange(6) - x) + np.ones((2, 1, 1, 1)),
    "centred": lambda xp, x: x - x.mean(axis=(0, 1, 2)),
    "slices": lambda xp, x: x[1:, ::2, None, 4:0:-3] * 2,
    "reversed": lambda xp, x: x[::-1, ::-2, ...],
    "empty slice": lambda xp, x: x[3:1, :, 9:] + 1,
    "integers": lambda xp, x: x[-2, :, 3],
    "views": lambda xp, x: xp.squeeze(xp.expand_dims(xp.permute_dims(x, (1, 2, 0)).mT.T, 1), 1),
    "broadcast": lambda xp, x: xp.broadcast_to(x, (2, *x.shape)),
    "in place": lambda xp, x: accumulate(x, np.arange(6)),
    "assignment": lambda xp, x: put(put(x, np.s_[1:4, :, ::2], np.arange(3)), 2, 7),
    "mask": lambda xp, x: put(x, x > 0, -1),
    "host mask": lambda xp, x: x[np.arange(7) % 3 == 0],
    "array index": lambda xp, x: x[1:, PICKS],
    "array assignment": lambda xp, x: put(x, np.s_[:, [1, 4, 1]], np.arange(3)[:, None]),
    "take": lambda xp, x: xp.take(x, PICKS, 0),
    "take along": lambda xp, x: xp.take_along_axis(x, PICKS[None, :, :1].repeat(6, 2), 1),
    "scatter add": lambda xp, x: xp.scatter_add(x, [6, 0, 6], np.arange(6)),
    "concat": lambda xp, x: xp.concat([x, x * 2.5], axis=1),
    "stack": lambda xp, x: xp.stack([x, -x], axis=1),
    "cumulative sum": lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True),
    "softmax": lambda xp, x: xp.softmax(x / 3, 1),
    "vecdot": lambda xp, x: xp.vecdot(x, x + 1, axis=1),
    "matrix product": lambda xp, x: x @ np.arange(12.0).reshape(6, 2),
    "vector product": lambda xp, x: np.arange(5.0) @ x,
    "like": lambda xp, x: xp.full_like(x, 3) + xp.zeros_like(x, dtype="int8"),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_gives_numpys_result_on_any_split(many, name):
    chance = random.Random(name)
    host = np.random.default_rng(0).integers(-9, 9, (7, 5, 6)).astype(float)
    expected = np.asarray(FORMULAS[name](NUMPY, host.copy()))
    tensors = [many.replicate(host), *(unevenly(many, host, axis, chance) for axis in range(3))]
    for x in tensors + [many.shard(host, axis % 3) for axis in examples(0, 3)]:
        result = FORMULAS[name](tr, x)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert_close(np.asarray(result), expected)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_can_be_captured_and_follows_its_input(many, name):
    first, second = np.random.default_rng(1).integers(-9, 9, (2, 7, 5, 6)).astype(float)
    for axis in examples(1, 3):
        x = unevenly(many, first, (axis + len(name)) % 3, random.Random(name))
        with many.capture() as graph:
            result = FORMULAS[name](tr, x)
        for host in first, second:
            many.memcpy(x, host)
            graph.replay()
            assert_close(np.asarray(result), np.asarray(FORMULAS[name](NUMPY, host.copy())))


@pytest.mark.parametrize("op", REDUCTIONS)
def test_a_reduction_keeps_numpys_nans_and_ties_and_every_replica_agrees(many, op):
    chance = random.Random(f"{op} {len(many.workers)}")
    for seed in examples(4, 60):
        host = awkward(chance.choice(["bool", "uint8", "int32", "float32", "float64"]), (4, 3, 3), seed)
        axis = chance.choice([None, 0, 1, 2, *[(0, 2)] * (not op.startswith("arg"))])
        keywords = {"axis": axis, "keepdims": chance.random() < 0.5}
        result = getattr(tr, op)(unevenly(many, host, chance.choice([0, 1]), chance), **keywords)
        for copy in result.shards if result.axis is None else [result]:
            assert_close(np.asarray(copy), np.asarray(getattr(np, op)(host, **keywords)), ulps=64)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_gives_ties_to_the_lowest_index(many, largest):
    host, chance = awkward("float32", (9, 4)), random.Random(0)
    for axis, k in [(0, 5), (1, 2), (0, 0)]:
        expected = many.topk(many.create_dn_tensor(host), k, axis=axis, largest=largest)
        found = many.topk(unevenly(many, host, 0, chance), k, axis=axis, largest=largest)
        for actual, wanted in zip(found, expected, strict=True):
            assert_close(np.asarray(actual), np.asarray(wanted))


@pytest.mark.parametrize(
    ("left", "right", "out"), [(0, None, 0), (None, 1, 1), (1, 0, None), (1, None, 0), (None, None, None)]
)
def test_matmul_takes_scales_and_beta_on_any_split(many, left, right, out):
    rng = np.random.default_rng(0)
    a, b, c = (
        rng.integers(-9, 9, (4, 7), np.int8),
        rng.integers(-9, 9, (7, 3), np.int8),
        np.ones((4, 3), "f4"),
    )
    by_row, by_column = np.float32([[1], [2], [3], [4]]), np.float32([1, 0.5, 2])
    lhs, rhs, result, lhs_scale, rhs_scale = (
        many.replicate(host) if axis is None else many.shard(host, axis)
        for host, axis in [
            (a, left),
            (b, right),
            (c, out),
            (by_row, 0 if left == 0 else None),
            (by_column, None),
        ]
    )
    many.matmul(lhs, rhs, result, lhs_scale=lhs_scale, rhs_scale=rhs_scale, alpha=2, beta=3).result()
    assert_close(np.asarray(result), 2 * (a * by_row) @ (b * by_column) + 3)
    assert_close(np.asarray(lhs @ rhs), a.astype(np.int32) @ b)


@pytest.mark.parametrize("out", [0, 1])
@pytest.mark.parametrize("axes", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_product_in_panels_may_overwrite_an_operand(many, axes, out, monkeypatch):
    monkeypatch.setattr(tiles, "LEAST_TILE_BYTES", 64)
    hosts = np.random.default_rng(0).integers(-9, 9, (2, 10, 10)).astype(float)
    operands = [*map(many.shard, hosts, axes)]
    many.matmul(*operands, operands[out], beta=1)
    assert_close(np.asarray(operands[out]), hosts[0] @ hosts[1] + hosts[out])


def test_a_k_means_step_gathers_and_scatters_by_sharded_labels(many):
    rng = np.random.default_rng(0)
    points, labels = rng.integers(0, 9, (11, 3)).astype(float), rng.integers(0, 4, 11)
    x, at, sums = many.shard(points), many.shard(labels), many.replicate(np.ones((4, 3)))
    tr.scatter_add(sums, at, x)
    expected = NUMPY.scatter_add(np.ones((4, 3)), labels, points)
    assert_close(np.asarray(sums[at] - x), expected[labels] - points)
    assert_close(np.asarray(tr.bincount(at, x[:, 0], minlength=5)), np.bincount(labels, points[:, 0], 5))
    assert_close(np.asarray(tr.take_along_axis(x, tr.argsort(x), 1)), np.sort(points))


def test_reshape_keeps_the_split_where_shards_stay_slices(many):
    host = np.arange(60).reshape(5, 4, 3)
    x = many.shard(host)
    for shape in [(-1,), (5, 12), (20, 3), (1, 5, 2, 6), (10, 6)]:
        assert_close(np.asarray(x.reshape(shape)), host.reshape(shape))


@pytest.mark.parametrize("axis", [0, 1])
def test_created_values_do_not_depend_on_the_split(many, axis):
    made = {
        "zeros": lambda **where: many.zeros((3, 4), **where),
        "full": lambda **where: many.full((3, 4), [1, 2, 3, 4], **where),
        "normal": lambda **where: many.random.normal(size=(3, 4), seed=1, **where),
        "uniform": lambda **where: many.random.uniform(size=(3, 4), seed=1, dtype="bfloat16", **where),
    }
    for make in made.values():
        assert make(shard=axis).axis == axis
        assert_close(np.asarray(make(shard=axis)), np.asarray(make()), ulps=0)
    assert_close(np.asarray(many.arange(3, 10, shard=0)), np.arange(3, 10))
    assert_close(np.asarray(many.linspace(0, 1, 7, shard=0)), np.linspace(0, 1, 7), ulps=0)


def test_quantize_along_the_split_axis_equals_one_workers(many):
    host = np.random.default_rng(0).standard_normal((7, 3), np.float32)
    for ours, one in zip(
        tr.quantize(many.shard(host), axis=0), tr.quantize(many.create_dn_tensor(host), axis=0), strict=True
    ):
        assert_close(np.asarray(ours), np.asarray(one), ulps=0)


def test_real_workers_run_a_sharded_program(ex):
    host = np.random.default_rng(0).standard_normal((301, 300)).astype(np.float32)
    x = ex.shard(host)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    expected = (host - host.mean(axis=0)) / host.std(axis=0)
    np.testing.assert_allclose(ex.read(z.T @ z).result(), expected.T @ expected, atol=1e-3)
    np.testing.assert_allclose(np.asarray(z.reshard(1)), expected, atol=1e-5)
    assert int(x.argmax()) == host.argmax()
