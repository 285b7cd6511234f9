import numpy as np
import pytest
from sklearn.cluster import KMeans

import tensorrelay as tr
from tensorrelay.jobs import _kmeans, _lloyd, _resume, _seeded, kmeans
from tensorrelay.jobs._resume import Run
from tests.jobs.iterative import answer, bits, clustering

DATA = _seeded.blobs(301, 4, 5, 0)


def assert_sklearns(found, data, init, tol=1e-4, max_iterations=300):
    theirs = KMeans(len(init), init=init, n_init=1, tol=tol, max_iter=max_iterations).fit(data)
    precision = 50 * float(np.finfo(data.dtype).eps)
    assert (found.iterations, found.centres.dtype) == (theirs.n_iter_, data.dtype)
    np.testing.assert_array_equal(found.labels, theirs.labels_, strict=True)
    np.testing.assert_allclose(found.centres, theirs.cluster_centers_, precision, precision)
    assert found.inertia == pytest.approx(theirs.inertia_, rel=precision)


@pytest.mark.parametrize(
    ("workers", "dtype", "options"),
    [
        (1, "float32", {"tol": 0}),
        (2, "float64", {}),
        (3, "float32", {"tol": 0.03}),
        (5, "float64", {"max_iterations": 3}),
    ],
)
def test_it_goes_as_scikit_learn_does_from_the_same_start(monkeypatch, workers, dtype, options):
    # On five workers only the first has a row for the second block.
    monkeypatch.setitem(_lloyd.BLOCK_BYTES, "cpu", 60 * 5 * 8)
    data = DATA.astype(dtype)
    found = answer(clustering(data, 5, data[:5], **options), workers)
    assert_sklearns(found, data, data[:5], **options)
    assert found.converged == ("max_iterations" not in options)


def test_empty_clusters_move_to_the_farthest_rows_on_a_real_worker(ex):
    init = np.vstack([DATA[:2], [[50] * 4, [-60] * 4], DATA[2:3]]).astype("float32")
    found = Run(ex, clustering(DATA, 5, init, max_iterations=4)).finish()
    assert_sklearns(found, DATA, init, max_iterations=4)


def test_more_clusters_than_distinct_rows_or_workers_than_rows_ends_with_no_nan():
    for data, clusters in (np.repeat([[0.0, 1], [4, 1]], 4, 0), 4), (np.ones((3, 1)), 3):
        found = answer(clustering(data, clusters), 5)
        assert (found.inertia, found.converged) == (0, True)
        assert np.array_equal(found.centres[found.labels], data)
        assert np.isfinite(found.centres).all()


@pytest.mark.parametrize(("offset", "scale"), [(1e5, 1), (0, 2.0**100), (0, 2.0**-100)])
def test_float32_data_far_from_the_origin_or_the_unit_loses_nothing(offset, scale):
    data = (DATA + offset) * scale
    plain = data.astype("float64") / scale - offset
    found, theirs = answer(clustering(data, 5, data[:5]), 1), KMeans(5, init=plain[:5]).fit(plain)
    assert np.array_equal(found.labels, theirs.labels_)
    assert found.inertia / scale / scale == pytest.approx(theirs.inertia_, rel=1e-5)


def test_the_seeded_start_finds_every_separate_cloud_on_any_number_of_workers():
    truth = np.repeat(np.arange(12), 5 + 3 * np.arange(12))
    data = 20 * np.eye(12)[truth] + np.random.default_rng(0).standard_normal((len(truth), 12))
    one, three, other = (answer(clustering(data, 12, seed=s), n) for s, n in [(0, 1), (0, 3), (1, 1)])
    assert bits(one.labels) == bits(three.labels) != bits(other.labels)
    for found in one, other:
        assert len(set(zip(truth, found.labels, strict=True))) == len(set(found.labels)) == 12


def test_memory_does_not_grow_as_rows_times_clusters(monkeypatch):
    monkeypatch.setitem(_lloyd.BLOCK_BYTES, "cpu", 1 << 18)
    data = _seeded.blobs(8000, 2, 5, 0).astype("float64")
    found = answer(clustering(data, 100, data[:100], max_iterations=1), 1, memory_limit=1 << 21)
    assert_sklearns(found, data, data[:100], max_iterations=1)


def test_memory_beside_outliers_does_not_grow_as_rows_times_clusters_times_columns(monkeypatch):
    monkeypatch.setitem(_lloyd.BLOCK_BYTES, "cpu", 1 << 18)  # Even one block's differences take 16 MiB.
    data = np.vstack([_seeded.blobs(1000, 64, 5, 0), np.full((1, 64), 9.97e36, "float32")])
    found = answer(clustering(data, 64, data[-64:], max_iterations=1), 1, memory_limit=4 << 20)
    assert np.flatnonzero(found.labels == 63).tolist() == [1000]


def test_a_value_that_cannot_be_clustered_is_reported():
    data = DATA.copy()
    data[[200, 290], 1] = np.nan, np.inf
    with pytest.raises(tr.UsageError, match="data: row 200 holds a NaN"):
        answer(clustering(data, 2))
    with pytest.raises(tr.UsageError, match="Replace the largest"):
        answer(clustering(np.array([[0], [1], [5], [-1.7e308]]), 3))


def clouds(columns, dtype):
    """500 rows about 0 and 500 about 5."""
    noise = np.random.default_rng(0).standard_normal((1000, columns))
    return (noise / 2 + np.repeat([0, 5], 500)[:, None]).astype(dtype)


def assert_clusters(found, data, truth):
    assert found.converged
    assert len(set(zip(truth, found.labels, strict=True))) == len(set(found.labels)) == len(set(truth))
    inertia = 0
    for label, centre in enumerate(found.centres):
        rows = data[found.labels == label].astype("float64")
        offsets = rows - rows[0]
        np.testing.assert_allclose(centre, rows[0] + offsets.mean(axis=0), rtol=1e-6, atol=1e-4)
        inertia += offsets.var(axis=0).sum() * len(rows)
    assert found.inertia == pytest.approx(inertia, rel=1e-4)


@pytest.mark.parametrize(
    ("fill", "dtype"),
    [(-999, "f4"), (999999, "f4"), (9.97e36, "f4"), (-3.4e38, "f4"), (9.97e36, "f8"), (1e200, "f8")],
)
def test_rows_of_a_fill_value_get_a_cluster_and_leave_the_others_as_they_were(fill, dtype):
    data = np.vstack([clouds(2, dtype), np.full((100, 2), fill, dtype)])
    found = answer(clustering(data, 3))
    assert_clusters(found, data, np.arange(1100) // 500)
    assert found.centres.dtype == dtype


def test_a_fill_value_gets_its_cluster_on_real_workers(ex):
    data = np.vstack([clouds(2, "float32"), np.full((100, 2), 9.97e36, "float32")])
    assert_clusters(Run(ex, clustering(data, 3)).finish(), data, np.arange(1100) // 500)


@pytest.mark.parametrize(
    ("fills", "clusters"),
    [
        ([[999999]] * 100, 2),
        ([[9.97e36]] * 3000, 3),
        ([[9.97e36], [-9.97e36]], 4),
        ([[9.97e36]] * 50 + [[999999]] * 50, 4),
    ],
)
def test_fill_values_may_be_the_majority_or_cancel_or_differ_in_size(fills, clusters):
    data = np.vstack([clouds(1, "float32"), np.float32(fills)])
    truth = np.where(abs(data[:, 0]) > 100, data[:, 0], (data[:, 0] > 2.5) & (clusters > 2))
    assert_clusters(answer(clustering(data, clusters), 3), data, truth)


def test_arithmetic_that_is_too_coarse_is_given_up_after_a_few_iterations():
    data, seen = np.vstack([clouds(4, "float64"), np.full((5000, 4), 9.97e36)]), []
    found = answer(clustering(data, 3), progress=lambda name, done, total: seen.append(done))
    assert sorted(np.bincount(found.labels)) == [500, 500, 5000]
    assert max(seen) < 10


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rows_with_a_fill_value_in_one_column_are_told_apart_by_the_others(dtype):
    data = clouds(2, dtype)
    data[::5, 0] = 9.97e36
    assert_clusters(answer(clustering(data, 4)), data, 2 * (data[:, 0] > 100) + (data[:, 1] > 2.5))


@pytest.mark.parametrize("fill", [-99, 999999, 9.97e36])
def test_outliers_do_not_stop_the_other_rows_from_converging_as_they_would_alone(fill):
    data = np.vstack([DATA, np.full((30, 4), fill, "float32")])
    found, alone = (
        answer(clustering(data, 6, data[[0, 1, 2, 3, 4, -1]]), 1),
        KMeans(5, init=DATA[:5]).fit(DATA),
    )
    assert (found.iterations, found.labels[:301].tolist()) == (alone.n_iter_, alone.labels_.tolist())


def test_clouds_that_are_merely_far_apart_stop_where_scikit_learn_does():
    data = DATA.astype("float64") + 200 * np.eye(4)[np.arange(301) % 4]
    found, theirs = answer(clustering(data, 9, data[:9]), 1), KMeans(9, init=data[:9]).fit(data)
    assert (found.iterations, found.labels.tolist()) == (theirs.n_iter_, theirs.labels_.tolist())


def test_an_outlier_that_fills_an_empty_cluster_leaves_no_trace_in_the_one_it_left():
    data = np.vstack([clouds(1, "float32"), np.float32([[9.97e36]])])
    found = answer(clustering(data, 3, [[0], [5], [-1e30]], max_iterations=1))
    np.testing.assert_allclose(found.centres[:2, 0], [0, 5], atol=0.1)
    assert np.bincount(found.labels).tolist() == [500, 500, 1]


def test_the_seeded_start_finds_far_clusters_that_are_too_rare_for_its_sample(monkeypatch):
    monkeypatch.setattr(_kmeans, "_SAMPLE", 50)
    monkeypatch.setattr(_kmeans, "_FAR_ROWS", 8)
    data = np.vstack([clouds(2, "float32"), np.float32([[300, 0], [300, 90], [300, -90]])])
    found = answer(clustering(data, 5, max_iterations=1))
    assert sorted(np.bincount(found.labels)) == [1, 1, 1, 500, 500]


@pytest.mark.parametrize("fill", [-99, 9.97e36])
def test_a_job_with_outliers_resumes_to_the_same_bits(tmp_path, monkeypatch, fill):
    for name in "SECONDS_BETWEEN_SAVES", "WORK_PER_SAVE", "ROUND_SECONDS":
        monkeypatch.setattr(_resume, name, 0)
    data = np.vstack([DATA, np.full((30, 4), fill, "float32")])
    init = data[[0, 1, 2, 3, 4, -1]]
    assert not answer(clustering(data, 6, init, max_iterations=5), 1, tmp_path).converged
    assert bits(answer(clustering(data, 6, init), 1, tmp_path)) == bits(answer(clustering(data, 6, init), 1))


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (DATA[:4], {}, "4 rows, too few for 5 clusters"),
        (DATA[0], {}, "rows, columns"),
        (DATA, {"init": DATA[:4]}, r"the centres are \(5, 4\)"),
        (DATA, {"tol": -1}, "tol must be"),
        (DATA, {"max_iterations": 0}, "1 or more"),
    ],
)
def test_bad_input_is_refused_before_a_worker_starts(monkeypatch, data, options, words):
    monkeypatch.delattr(tr, "Executor")
    with pytest.raises(tr.UsageError, match=words):
        kmeans(data, 5, **options)
