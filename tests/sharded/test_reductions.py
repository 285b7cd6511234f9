"""A reduction or a scan along the split axis keeps the partial state that one worker's kernel does."""

import math

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._passes.reshard import builder

BIG = 1e308


def split(ex, values, at):
    values = np.asarray(values)
    return ex.from_shards([ex.create_dn_tensor(values[:at]), ex.create_dn_tensor(values[at:], on=1)])


CASES = {
    "a zero beside an overflow": ("prod", np.arange(400.0), 0),
    "factors that cancel": ("prod", [1e200, 1e200, 1e-200, 1e-200], 1),
    "float32 factors that cancel": ("prod", np.float32([2.0**100] * 20 + [2.0**-100] * 20), 1),
    "a product that does overflow": ("prod", [1e200, -1e200, 1e200, 1e-200], -math.inf),
    "a share of a sum that overflows": ("sum", [-BIG, 0, BIG, BIG], BIG),
    "a share of a mean that overflows": ("mean", [-BIG, 0, BIG, BIG], BIG / 4),
    "a sum that does overflow": ("sum", [0, 0, BIG, BIG], math.inf),
    "an infinity": ("sum", [1, 2, -math.inf, 3], -math.inf),
    "tiny terms": ("sum", [3e-320, 1e-320, 2e-320, 4e-320], 3e-320 + 1e-320 + 2e-320 + 4e-320),
    "a mean that no float holds": ("var", [2.0**53, 2.0**53 + 2] * 2, 1),
    "values whose sum overflows": ("std", [BIG] * 4, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_a_split_loses_nothing_that_one_worker_keeps(ex, name):
    op, values, expected = CASES[name]
    for at in 0, 1, len(values) // 2, len(values):
        copies = getattr(tr, op)(split(ex, values, at)).shards
        assert [float(copy) for copy in copies] == pytest.approx([expected] * 2, rel=1e-15, abs=0)


def test_what_rounding_loses_in_one_shard_is_kept_for_the_total(ex):
    values = np.zeros(4096)
    values[0], values[1001], values[-1] = 2.0**60, 1, -(2.0**60)
    assert float(ex.create_dn_tensor(values).sum()) == float(ex.shard(values).sum()) == 1


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "var", "std"])
def test_many_totals_go_round_the_ring_whole(ex, op, monkeypatch):
    monkeypatch.setattr(builder, "SMALL_BYTES", 0)
    host = np.random.default_rng(0).uniform(0.5, 2, (7, 5, 3))
    for axis, keepdims in (1, False), ((1, 2), True):
        found = getattr(tr, op)(ex.shard(host, 1), axis=axis, keepdims=keepdims)
        np.testing.assert_allclose(np.asarray(found), getattr(np, op)(host, axis, keepdims=keepdims), 1e-13)


def test_totals_are_replayed(ex):
    x = ex.shard([1e200, 1e200, 1e-200, 1e-200])
    with ex.capture() as graph:
        x[:1] *= 2
        product = x.prod()
    graph.replay(times=3)
    assert float(product) == pytest.approx(8)


@pytest.mark.parametrize(
    "values",
    [
        [-BIG, 0, BIG, BIG],
        [BIG, -BIG] * 4,
        np.float32([-3e38, 0, 3e38, 3e38]),
        [1e20, 0, -1e20, 1],
        [1, math.inf, 1, -math.inf],
    ],
    ids=str,
)
def test_a_running_sum_goes_on_from_the_shards_before(many, values):
    with np.errstate(invalid="ignore"):
        expected = np.cumsum(values)
    np.testing.assert_array_equal(np.asarray(tr.cumulative_sum(many.shard(values))), expected)


def test_a_running_sum_takes_its_carry_on_every_back_end(ex):
    host = np.float64([[-BIG, 1], [0, 2], [BIG, 3], [BIG, 4]])
    found = tr.cumulative_sum(ex.shard(host), axis=0, include_initial=True)
    np.testing.assert_array_equal(np.asarray(found), np.cumulative_sum(host, axis=0, include_initial=True))
