import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorrelay as tr
from tensorrelay.jobs import SearchIndex, _shard, _vectors, search
from tests.jobs.reference import assert_exact, brute_force, normal
from tests.support.interpreter import interpreted

metrics = pytest.mark.parametrize("metric", ["ip", "cosine", "l2"])


@pytest.fixture
def small_tiles(monkeypatch):
    for device in _shard.TILINGS:
        monkeypatch.setitem(_shard.TILINGS, device, _shard.Tiling(queries=4, scores=1024))
    monkeypatch.setattr(_shard, "_ROWS_A_NOMINEE", 8)


def hits_of(ex, corpus, queries, top=10, **options):
    with SearchIndex(ex, corpus, **options) as index:
        return index.search(queries, top=top)


@metrics
def test_hits_equal_float64_numpy_across_tiles_batches_and_shards(ex, metric, small_tiles):
    corpus, queries = normal(1101, 19), normal(9, 19)
    assert_exact(hits_of(ex, corpus, queries, metric=metric), corpus, queries, 10, metric)


@metrics
def test_int8_finds_nearly_the_same_rows_with_nearly_the_same_scores(ex, metric, small_tiles):
    corpus, queries = normal(700, 32) * np.linspace(0.5, 2, 700, dtype=np.float32)[:, None], normal(6, 32)
    hits = hits_of(ex, corpus, queries, metric=metric, int8=True)
    indices, scores = brute_force(corpus, queries, 10, metric)
    assert (hits.indices[:, :, None] == indices[:, None]).any(axis=1).mean() >= 0.9
    np.testing.assert_allclose(hits.scores, scores, rtol=0.02)


def test_workers_read_their_own_rows_of_a_file(ex, tmp_path, monkeypatch):
    corpus, query = normal(300, 8).astype(">f2", order="F"), normal(8)
    monkeypatch.chdir(tmp_path)
    np.savez_compressed("both.npz", corpus=corpus, query=query)
    assert_exact(hits_of(ex, "both.npz:corpus", "both.npz:query"), corpus, query, 10)


@metrics
@pytest.mark.parametrize("int8", [False, True])
def test_equal_rows_come_lowest_index_first_however_many_tie(cpu_ex, metric, int8):
    distinct = normal(7, 33)
    corpus = distinct[np.arange(2003) % 7]
    hits = hits_of(cpu_ex, corpus, distinct, metric=metric, int8=int8)
    np.testing.assert_array_equal(hits.indices, np.arange(7)[:, None] + 7 * np.arange(10))


def test_the_answer_is_the_same_to_the_bit_on_any_number_of_workers(cpu_ex):
    corpus, queries = np.tile(normal(167, 50), (3, 1)), normal(20, 50)
    with tr.Executor(1, device="cpu") as alone:
        for options in ({"metric": "cosine"}, {"metric": "l2", "int8": True}, {"int8": True}):
            one, two = (hits_of(executor, corpus + 3, queries, **options) for executor in (alone, cpu_ex))
            np.testing.assert_array_equal(one.indices, two.indices)
            np.testing.assert_array_equal(one.scores, two.scores)


@metrics
@pytest.mark.parametrize(("offset", "dtype"), [(1e2, np.float32), (1e4, np.float32), (1e6, np.float64)])
def test_data_far_from_the_origin_keeps_its_ranking(cpu_ex, metric, offset, dtype):
    corpus, queries = normal(3000, 24).astype(dtype) + offset, normal(5, 24).astype(dtype) + offset
    if metric == "cosine" and dtype is np.float64:
        queries -= offset  # Float64 itself cannot order cosines this close to 1.
    assert_exact(hits_of(cpu_ex, corpus, queries, metric=metric), corpus, queries, 10, metric)


def test_l2_keeps_its_ranking_in_clusters_far_apart_where_no_centre_helps(cpu_ex):
    corpus = normal(3000, 24) * 0.01 + np.float32([0, 3000, -3000]).repeat(1000)[:, None]
    hits = hits_of(cpu_ex, corpus, corpus[::500], metric="l2")
    assert_exact(hits, corpus, corpus[::500], 10, "l2")
    assert not hits.scores[:, 0].any()


def assert_nearly_exact(hits, corpus, queries, metric):
    indices, scores = brute_force(corpus, queries, 10, metric)
    assert (hits.indices[:, :, None] == indices[:, None]).any(axis=1).mean() >= 0.97
    np.testing.assert_allclose(hits.scores, scores, rtol=0.01)


@metrics
@pytest.mark.parametrize("offset", [5, 1000])
def test_int8_spends_no_bits_on_a_common_offset(ex, metric, offset, small_tiles):
    corpus, queries = normal(700, 24) + offset, normal(20, 24) + offset
    assert_nearly_exact(hits_of(ex, corpus, queries, metric=metric, int8=True), corpus, queries, metric)


@pytest.mark.parametrize(("metric", "save"), [("ip", None), ("cosine", np.save), ("l2", np.savez_compressed)])
def test_int8_finds_an_offset_that_the_first_rows_lack(cpu_ex, metric, save, tmp_path):
    source = corpus = np.vstack([np.zeros((90_000, 24), "float32"), normal(700, 24) + 1000])
    if save:
        with open(source := tmp_path / "corpus", "wb") as file:
            save(file, corpus)
    queries = normal(20, 24) + 1000
    assert_nearly_exact(hits_of(cpu_ex, source, queries, metric=metric, int8=True), corpus, queries, metric)


@metrics
def test_int8_refuses_groups_whose_offsets_no_one_centre_can_serve(cpu_ex, metric):
    corpus = normal(1400, 24) + 1000 * normal(2, 24).repeat(700, axis=0)
    with pytest.raises(tr.UsageError, match=r"loses most of the neighbours.*without int8"):
        SearchIndex(cpu_ex, corpus, metric=metric, int8=True)


def test_int8_warns_when_only_a_few_rows_lose_their_neighbours(cpu_ex, caplog):
    corpus = normal(2000, 24)
    SearchIndex(cpu_ex, corpus, metric="l2", int8=True).close()
    assert "loses most" not in caplog.text
    corpus[-80:] += 1000 * normal(24)
    SearchIndex(cpu_ex, corpus, metric="l2", int8=True).close()
    assert "loses most of the neighbours" in caplog.text


def test_int8_cosine_beside_an_offset_keeps_short_rows_and_zero_rows(cpu_ex):
    corpus, queries = normal(700, 24) + 1000, normal(20, 24) + 1000
    corpus[::3] *= 1e-6
    corpus[5] = 0
    with SearchIndex(cpu_ex, corpus, metric="cosine", int8=True) as index:
        assert_nearly_exact(index.search(queries), corpus, queries, "cosine")
        opposite = index.search(-queries[0], top=1)
    assert (opposite.indices.item(), opposite.scores.item()) == (5, 0)


@pytest.mark.parametrize(("scale", "words"), [(1e-60, "too small"), (1e60, "too large")])
def test_int8_refuses_rows_that_its_scales_cannot_hold(cpu_ex, scale, words):
    with pytest.raises(tr.UsageError, match=words):
        SearchIndex(cpu_ex, normal(50, 8).astype("float64") * scale, int8=True)


@metrics
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_values_whose_products_leave_float32_still_rank(cpu_ex, metric, scale):
    corpus, queries = normal(500, 8) * scale, normal(3, 8) * scale
    assert_exact(hits_of(cpu_ex, corpus, queries, metric=metric), corpus, queries, 10, metric)


@pytest.mark.parametrize("int8", [False, True])
def test_a_zero_vector_has_cosine_zero_with_everything(cpu_ex, int8):
    corpus, queries = np.abs(normal(200, 6)), np.float32([[0] * 6, [-1] * 6])
    corpus[[150, 20]] = 0
    hits = hits_of(cpu_ex, corpus, queries, top=2, metric="cosine", int8=int8)
    assert hits.indices.tolist() == [[0, 1], [20, 150]]
    assert not hits.scores.any()


@pytest.mark.parametrize(("rows", "dim", "top"), [(1, 3, 10), (3, 1, 10), (40, 5, 40), (400, 5, 300)])
def test_few_rows_give_as_many_hits_as_there_are(cpu_ex, rows, dim, top):
    corpus, queries = normal(rows, dim), normal(2, dim)
    assert_exact(hits_of(cpu_ex, corpus, queries, top), corpus, queries, top)


def test_no_queries_give_no_hits(cpu_ex):
    hits = hits_of(cpu_ex, normal(50, 4), normal(0, 4))
    assert hits.indices.shape == hits.scores.shape == (0, 10)


def test_a_corpus_row_that_cannot_be_ranked_is_named_and_leaves_nothing_behind(cpu_ex, tmp_path):
    corpus = normal(100, 4)
    corpus[[31, 77], 2] = np.nan
    np.save(tmp_path / "corpus.npy", corpus)
    live = cpu_ex.stats().result().live_bytes
    with pytest.raises(tr.UsageError, match=r"corpus\.npy: row 31 holds nan") as kept:
        SearchIndex(cpu_ex, tmp_path / "corpus.npy")
    cpu_ex.synchronize().result()
    assert cpu_ex.stats().result().live_bytes == live, kept


def test_a_load_that_fails_with_pieces_to_go_leaves_nothing_behind(cpu_ex, monkeypatch):
    monkeypatch.setattr(_vectors, "PIECE_ELEMENTS", 20)
    corpus = normal(100, 4)
    corpus[57, 2] = np.inf
    live = cpu_ex.stats().result().live_bytes
    with pytest.raises(tr.UsageError, match="row 57 holds inf") as kept:
        SearchIndex(cpu_ex, corpus, metric="l2", int8=True)
    assert cpu_ex.stats().result().live_bytes == live, kept


@pytest.mark.parametrize(("workers", "rows"), [(3, 1), (5, 3), (3, 769), (5, 1283)])
def test_uneven_and_empty_shards_need_no_fused_kernel_which_a_warm_cache_lacks(
    workers, rows, small_tiles, monkeypatch
):
    corpus, queries = normal(rows, 19), normal(4, 19)  # A tile is 256 rows, which only some shards pass.
    with interpreted(0, workers) as (ex, _):
        monkeypatch.setattr(ex._stream.fusion, "_launch", None)
        assert_exact(hits_of(ex, corpus, queries, metric="l2"), corpus, queries, 10, "l2")
        rounded = hits_of(ex, corpus + 9, corpus[-1] + 9, top=1, metric="cosine", int8=True)
        assert rounded.indices.tolist() == [[rows - 1]]


def test_a_closed_index_frees_its_shards_and_refuses_to_search(cpu_ex):
    live = cpu_ex.stats().result().live_bytes
    with SearchIndex(cpu_ex, normal(100, 4), metric="l2") as index:
        assert index.shape == (100, 4)
        index.search(normal(4))
    cpu_ex.synchronize().result()
    assert cpu_ex.stats().result().live_bytes == live
    with pytest.raises(tr.UsageError, match="closed"):
        index.search(normal(4))


def test_threads_may_share_an_index(cpu_ex):
    corpus, queries = normal(500, 8), normal(8, 8)
    with SearchIndex(cpu_ex, corpus) as index, ThreadPoolExecutor(4) as pool:
        for query, hits in zip(queries, pool.map(index.search, queries), strict=True):
            assert_exact(hits, corpus, query, 10)


@pytest.mark.slow
def test_memory_does_not_grow_with_corpus_times_queries(cluster):
    corpus, queries = normal(100_000, 4), normal(2000, 4)  # All their scores would take 800 MB.
    with tr.Executor(1, device="cpu", memory_limit=48 << 20) as ex:
        with pytest.raises(tr.OutOfMemoryError):
            SearchIndex(ex, np.broadcast_to(np.float32(1), (1 << 20, 16)), metric="l2")
        hits = hits_of(ex, corpus, queries)
    np.testing.assert_array_equal(hits.indices[::100], brute_force(corpus, queries[::100], 10)[0])


def test_search_runs_the_whole_job_and_reports_progress(cluster):
    corpus, queries, seen = normal(90, 4), normal(3, 4), []
    hits = search(corpus, queries, top=2, workers=1, device="cpu", progress=lambda *step: seen.append(step))
    assert_exact(hits, corpus, queries, 2)
    assert seen[-3:] == [("load", 90, 90), ("search", 0, 3), ("search", 3, 3)]


@pytest.mark.parametrize("options", [{"top": 0}, {"top": 2.5}, {"metric": "L2"}])
def test_search_refuses_a_bad_argument_before_it_starts_an_executor(options, monkeypatch):
    monkeypatch.setattr(tr, "Executor", None)
    with pytest.raises(tr.UsageError, match=next(iter(options))):
        search(normal(5, 4), normal(4), **options)


@metrics
def test_minilm_word_embeddings_equal_float64_numpy(cpu_ex, metric):
    path = os.environ.get("TENSORRELAY_TEST_MINILM") or pytest.skip("TENSORRELAY_TEST_MINILM is not set")
    name = "embeddings.word_embeddings.weight"
    corpus = load_file(path)[name]
    assert corpus.shape == (30_522, 384)
    queries = corpus[::1000]
    exact = hits_of(cpu_ex, f"{path}:{name}", queries, metric=metric)
    assert_exact(exact, corpus, queries, 10, metric)
    rounded = hits_of(cpu_ex, f"{path}:{name}", queries, metric=metric, int8=True)
    assert (rounded.indices[:, :, None] == exact.indices[:, None]).any(axis=1).mean() >= 0.9
