"""A reduction of values that are computed from other workers' elements stores none of them."""

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._passes.reshard import tiles
from tensorrelay_workers.protocol.fused import REDUCTIONS
from tests.sharded.test_expressions import NUMPY
from tests.sharded.test_traffic import EDGES, HOST, LIMITS, ROW, SHARD, WORKERS, sent_by
from tests.support.interpreter import interpreted

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

OPS = (*REDUCTIONS, "softmax")
EXPRESSIONS = {
    "shifted": ((23, 4), lambda x: abs(x[1:] - x[:-1]) * 2, [None, 0, 1]),
    "transposed": ((12, 12), lambda x: x + x.T, [None, 0, 1]),
    "vector": ((40,), lambda x: x[::-1] - x, [None]),
    "few long rows": ((3, 2, 30), lambda x: x[1:] * x[:-1] - x[0], [0, 1, 2, (0, 2), (1, 2)]),
    "many short rows": ((30, 2, 2), lambda x: (x + x[::-1]).mT.T, [None, 0, 2, (0, 2)]),
}


def split(ex, host):
    """Unevenly over four workers, of which one gets nothing."""
    parts = np.split(host, [len(host) // 3] * 2 + [len(host) * 3 // 4])
    return ex.from_shards([ex.create_dn_tensor(part, on=at) for at, part in enumerate(parts)])


def expected_of(op, values, axis, **options):
    if op.startswith("arg") and isinstance(axis, tuple):
        lines = np.moveaxis(values, axis, range(-len(axis), 0))
        found = getattr(np, op)(lines.reshape(*lines.shape[: -len(axis)], -1), -1)
        return np.expand_dims(found, axis) if options.get("keepdims") else found
    return getattr(NUMPY, op)(values, axis, **options)


CASES = [
    *((name, "float64", ("var", "max", "argmin", "softmax")) for name in EXPRESSIONS),
    ("shifted", "float64", OPS),
    ("transposed", "int32", ("sum", "prod", "mean", "argmax", "all")),
]


@pytest.mark.parametrize(("name", "dtype", "ops"), CASES)
def test_a_reduction_in_slabs_equals_numpys(name, dtype, ops):
    shape, expression, axes = EXPRESSIONS[name]
    host = np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)
    with interpreted(0, 4, limits={tiles: {"LEAST_TILE_BYTES": 24, "MOST_TILE_BYTES": 24}}) as (ex, network):
        network.flakiness = 0
        x = split(ex, host)
        for op in ops:
            for axis in axes:
                options = {"keepdims": True} if op in ("prod", "std", "max", "argmax") else {}
                found = getattr(tr, op)(expression(x), axis, **options)
                expected = expected_of(op, expression(host), axis, **options)
                np.testing.assert_allclose(
                    np.asarray(found), expected, 1e-12, 1e-12, err_msg=f"{op} {axis}", strict=True
                )


@pytest.mark.parametrize("op", ["argmin", "argmax"])
def test_the_first_nan_wins_whichever_slab_comes_first(op):
    host = np.arange(144.0).reshape(12, 12)
    host[[3, 9], [10, 5]] = np.nan
    with interpreted(0, 4, limits={tiles: {"LEAST_TILE_BYTES": 24}}) as (ex, _):
        x = split(ex, host)
        for axis in None, 0, 1:
            found = getattr(tr, op)(x + x.T, axis)
            np.testing.assert_array_equal(np.asarray(found), getattr(np, op)(host + host.T, axis))


LARGE = {
    "shifted": (HOST, lambda x: abs(x[1:] - x[:-1]), [None, 0, 1]),
    "transposed": (HOST.reshape(128, 128), lambda x: x + x.T, [None, 0, 1]),
    "vector": (HOST.ravel(), lambda x: x * x[::-1], [None]),
    "a row each": (HOST.reshape(WORKERS, -1), lambda x: x[1:] - x[:-1], [None, 1]),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("op", ["std", "argmin", "softmax"])
def test_a_reduction_needs_no_memory_for_its_values(name, op):
    host, expression, axes = LARGE[name]
    limit = SHARD * (1 + (op == "softmax")) + SHARD * 3 // 4
    with interpreted(0, WORKERS, limits=LIMITS, memory_limit=limit) as (ex, network):
        network.flakiness = 0
        x = ex.shard(host)
        for axis in axes:
            found = np.asarray(getattr(tr, op)(expression(x), axis))
            np.testing.assert_allclose(found, expected_of(op, expression(host), axis), 1e-12, 1e-12)


@pytest.mark.parametrize("op", ["max", "argmax", "var"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_shifted_operand_moves_only_its_edge_rows(op, axis):
    with interpreted(0, WORKERS, limits=LIMITS) as (ex, _):
        x = ex.shard(HOST)
        merging = sent_by(ex, lambda: getattr(tr, op)(x, axis))[1]
        sent = sent_by(ex, lambda: getattr(tr, op)(x[2:] - 2 * x[1:-1] + x[:-2], axis))[1]
        assert sent - merging == 2 * EDGES * ROW


def test_slabs_run_on_every_back_end_and_are_replayed(ex, monkeypatch):
    monkeypatch.setattr(tiles, "LEAST_TILE_BYTES", 64)
    host = np.random.default_rng(0).standard_normal((6, 3, 50))
    x, values = ex.shard(host), host + host[::-1]
    cases = ("var", 0), ("max", 0), ("argmin", None), ("sum", (1, 2)), ("softmax", 1)
    with ex.capture() as graph:
        results = [getattr(tr, op)(x + x[::-1], axis) for op, axis in cases]
    graph.replay(times=2)
    for found, (op, axis) in zip(results, cases, strict=True):
        np.testing.assert_allclose(np.asarray(found), expected_of(op, values, axis), 1e-12, 1e-12)
