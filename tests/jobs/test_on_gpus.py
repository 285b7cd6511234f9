"""What the jobs do only on GPUs: the scan in float16, and their own kernels."""

import numpy as np
import pytest

from tensorrelay.jobs import SearchIndex, _cuda, _half, _index, _shard
from tensorrelay.jobs._lloyd import Rows
from tensorrelay.jobs._metrics import METRICS, relative_error
from tensorrelay_workers.backends.cuda.compiler import Nvrtc
from tensorrelay_workers.kernels import declaration, native
from tests.jobs.iterative import simulated
from tests.jobs.reference import assert_exact, normal
from tests.support.cuda.rig import real_cupy
from tests.support.kernels import compiled

metrics = pytest.mark.parametrize("metric", ["ip", "cosine", "l2"])


@pytest.fixture(params=["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpus(executors):
    yield executors("cuda")
    executors("cuda").synchronize().result(timeout=60)


@pytest.fixture
def scans(monkeypatch):
    """Each scan's dtype of operands and number of queries. Batches are of 4, and tiles of 256 rows."""
    monkeypatch.setitem(_shard.TILINGS, "cuda", _shard.Tiling(queries=4, scores=1024))
    monkeypatch.setattr(_shard, "_ROWS_A_NOMINEE", 8)
    monkeypatch.setattr(_index, "_FEWEST_IN_HALF", 2)
    seen, scan = [], _shard.ShardedCorpus.scan

    def noted(self, queries, width, dtype, scaling):
        seen.append((dtype if scaling is None else "float16", len(queries)))
        return scan(self, queries, width, dtype, scaling)

    monkeypatch.setattr(_shard.ShardedCorpus, "scan", noted)
    return seen


@pytest.mark.parametrize(("metric", "unit"), [("ip", 1e9), ("cosine", 1e-9), ("l2", 1e6)])
def test_one_float16_scan_settles_ordinary_data_in_any_unit(gpus, scans, metric, unit):
    corpus, queries = normal(513, 40) * unit, normal(5, 40) * unit  # One shard has a second tile, of one row.
    queries[0], queries[1] = corpus[256], 0
    with SearchIndex(gpus, corpus, metric=metric) as index:
        assert_exact(index.search(queries), corpus, queries, 10, metric)
    assert scans == [("float16", 4), ("float32", 1)]


def test_a_float16_scan_of_int8_rows_gives_the_bits_of_a_float32_one(gpus, scans):
    corpus, queries = normal(300, 40) + 2, normal(2, 40)
    with SearchIndex(gpus, corpus, metric="cosine", int8=True) as index:
        assert index._rounding.direction is not None
        together, apart = index.search(queries), [index.search(query) for query in queries]
    assert scans == [("float16", 2), ("float32", 1), ("float32", 1)]
    for found, parts in zip(together, zip(*apart, strict=True), strict=True):
        np.testing.assert_array_equal(found, np.vstack(parts))


def test_rows_that_float16_cannot_tell_apart_are_scanned_again_and_it_is_given_up(gpus, scans):
    corpus, queries = 1 + normal(200, 40) / 3000, 1 + normal(12, 40) / 10
    with SearchIndex(gpus, corpus) as index:
        assert_exact(index.search(queries), corpus, queries, 10)
    # The second batch is on its way before the first is answered.
    assert [dtype for dtype, _ in scans[:3]] == ["float16", "float16", "float32"]
    assert [dtype for dtype, _ in scans].count("float16") == 2


def by_the_worst_tensor_core(lhs, rhs):
    """It flushes subnormals, takes one product at a time, and rounds every sum down."""
    lhs, rhs = (np.where(abs(each) < 2.0**-14, 0, each.astype("float64")) for each in (lhs, rhs))
    sums = np.zeros((len(lhs), len(rhs)))
    for products in lhs.T[:, :, None] * rhs.T[:, None]:
        unit = np.ldexp(1.0, np.frexp(np.maximum(abs(sums), abs(products)))[1] - 24)
        sums = (np.floor(sums / unit) + np.floor(products / unit)) * unit
    return sums


@metrics
def test_the_float16_bound_holds_where_every_rounding_goes_one_way_and_is_nearly_reached(metric):
    # Once scaled, all but the last of these lie just under the midpoint between two float16s.
    worst = np.r_[np.full(255, (1 + 2**-11 - 2**-20) / 16), 0]
    worst[-1] = np.sqrt(1 - worst @ worst)
    mixed = normal(20, 256) / 32 * np.logspace(0, -10, 20)[:, None] * np.logspace(0, -8, 256)
    rows, queries = np.float32([worst, *mixed]), np.float32([worst, *mixed[::-1], *mixed[:3] * 1e8])
    lengths, of_rows = (np.linalg.norm(each.astype("float64"), axis=1) for each in (queries, rows))
    scaling, terms = (
        _half.Scaling.of(metric, lengths, float(of_rows.max())),
        METRICS[metric].terms(of_rows**2),
    )
    with simulated(1) as (ex, _):
        scan = _half.HalfScan(ex, scaling, ex.create_dn_tensor(queries), None, len(rows))
        tile = {"rows": ex.create_dn_tensor(rows), "float32": ex.create_dn_tensor(np.float32(terms))}
        scanned = by_the_worst_tensor_core(*map(np.asarray, scan.operands(tile))).T / scaling.gains
    true = METRICS[metric].score(np.float64(rows)[:, None].repeat(len(queries), 1), np.float64(queries))
    error = relative_error(256, rows.dtype) + _half.error(256)
    assert (METRICS[metric].ceiling(scanned, lengths, of_rows.max(), error) >= true).all()
    assert METRICS[metric].ceiling(scanned, lengths, of_rows.max(), error / 3)[0, 0] < true[0, 0]


@pytest.mark.parametrize(("count", "dim", "clusters"), [(2101, 35, 70), (1, 1, 3)])
def test_k_means_kernels_equal_numpy_across_their_tiles_and_repeat_to_the_bit(gpus, count, dim, clusters):
    # Whole numbers make every distance exact, and many of them equal.
    data, centres = np.round(normal(count, dim)), np.round(normal(clusters, dim))
    values = normal(count, dim) * np.logspace(-15, 15, count, dtype="float32")[:, None]
    rows = Rows(gpus, gpus.shard(np.asfortranarray(data)), clusters)
    labels = np.asarray(rows.assign(gpus.replicate(np.asfortranarray(centres))))
    np.testing.assert_array_equal(labels, np.square(data[:, None] - centres).sum(axis=2).argmin(axis=1))

    x = gpus.shard(values)
    (sums, sizes), again = map(np.asarray, rows._totals(x)), np.asarray(rows._sums(x))
    np.testing.assert_array_equal(sizes, np.bincount(labels, minlength=clusters))
    np.testing.assert_allclose(sums, np.eye(clusters)[labels].T @ values, rtol=1e-9)
    assert sums.tobytes() == again.tobytes()


@pytest.mark.parametrize(
    ("name", "macros"),
    [
        ("nearest", {"DATA": "float", "REAL": "float", "BY_DIFFERENCES": 0, "ACROSS": 4, "THREADS": 128}),
        ("nearest", {"DATA": "float", "REAL": "double", "BY_DIFFERENCES": 1, "ACROSS": 8, "THREADS": 128}),
        ("totals", {"DATA": "float", "THREADS": 128}),
        ("rescore", {}),
    ],
)
def test_each_kernel_compiles_by_nvrtc_and_keeps_out_of_local_memory(name, macros):
    text = _cuda.source(name, **macros)
    strict = tuple(f"--ptxas-options=--{each}" for each in ("warn-on-local-memory-usage", "warning-as-error"))
    source = native.cuda_source(text, declaration.parse(text, name, cuda=True), strict)
    assert f".text.{name}\0".encode() in compiled(Nvrtc(real_cupy(), "sm_90"), source)
