"""A product in panels into a user's output, or into a narrow dtype."""

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._passes.reshard import tiles
from tests.sharded.test_traffic import EDGES, HOST, LIMITS, SHARD, WORKERS, sent_by
from tests.support.interpreter import interpreted

SQUARE = HOST.reshape(128, 128)
TINY_TILES = {tiles: {"LEAST_TILE_BYTES": 64}}


@pytest.mark.parametrize("axes", [(1, 0, 0), (1, 1, 0), (1, 0, 1), (0, 0, 0)], ids=str)
def test_a_product_into_an_output_needs_no_further_shard(axes):
    with interpreted(0, WORKERS, limits=LIMITS, memory_limit=3 * SHARD + SHARD // 2) as (ex, network):
        network.flakiness = 0
        lhs, rhs, out = (ex.shard(SQUARE, axis) for axis in axes)
        sent = sent_by(ex, lambda: ex.matmul(lhs, rhs, out, alpha=2, beta=3))[1]
        np.testing.assert_array_equal(np.asarray(out), 2 * SQUARE @ SQUARE + 3 * SQUARE)
        assert sent <= EDGES * (SQUARE.nbytes + SHARD)


@pytest.mark.parametrize(
    ("given", "result"), [("float16", "float16"), ("int8", "int32"), ("float64", "float32")]
)
@pytest.mark.parametrize("beta", [0, 2])
def test_panels_are_summed_before_they_are_rounded(given, result, beta):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-30, 30, shape) for shape in ((2, 11, 13), (13, 9), (2, 11, 9)))
    with interpreted(0, 3, limits=TINY_TILES) as (ex, _):
        lhs, rhs, out = (
            ex.shard(a.astype(given), 2),
            ex.shard(b.astype(given), 1),
            ex.shard(c.astype(result), 1),
        )
        ex.matmul(lhs, rhs, out, beta=beta)
        np.testing.assert_array_equal(np.asarray(out), (a @ b + beta * c).astype(result))


def test_an_output_keeps_its_values_if_the_product_fails_and_is_cleared_by_the_next():
    host = SQUARE[:12, :12]
    with interpreted(0, 3, limits=TINY_TILES) as (ex, _):
        x, out = ex.shard(host, 1), ex.shard(host)
        out[...] = 7
        bad = x[ex.shard(np.arange(12) + 1)]
        with pytest.raises(tr.OpError):
            ex.matmul(bad.T, x, out).result()
        ex.recover(out)
        np.testing.assert_array_equal(np.asarray(out), np.full((12, 12), 7))
        with pytest.raises(tr.OpError):
            ex.matmul(bad.T, x, out).result()
        ex.matmul(x, x, out)
        np.testing.assert_array_equal(np.asarray(out), host @ host)


def test_a_narrow_product_runs_on_every_back_end_and_is_replayed(ex, monkeypatch):
    monkeypatch.setattr(tiles, "LEAST_TILE_BYTES", 256)
    host = SQUARE[:24, :24] // 4
    x, out = ex.shard(host.astype("float16")), ex.ones((24, 24), dtype="float32", shard=0)
    with ex.capture() as graph:
        square = x @ x
        ex.matmul(x.T, x.T, out, beta=1)
    graph.replay(times=2)
    np.testing.assert_array_equal(np.asarray(square), (host @ host).astype("float16"))
    np.testing.assert_array_equal(np.asarray(out), 1 + 2 * (host @ host).T)
