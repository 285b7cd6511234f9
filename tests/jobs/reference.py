"""The search by its definition, in float64 NumPy."""

import numpy as np


def brute_force(corpus, queries, top, metric="ip"):
    corpus, queries = np.asarray(corpus, np.float64), np.atleast_2d(np.asarray(queries, np.float64))
    scores = np.empty((len(queries), len(corpus)))
    lengths = np.linalg.norm(corpus, axis=1)
    for row, query in zip(scores, queries, strict=True):
        row[:] = ((corpus - query) ** 2 if metric == "l2" else corpus * query).sum(axis=1)
        if metric == "cosine":
            both = lengths * np.linalg.norm(query)
            row /= np.where(both > 0, both, 1)
    indices = np.argsort(scores if metric == "l2" else -scores, axis=1, kind="stable")[:, :top]
    return indices, np.take_along_axis(scores, indices, 1)


def assert_exact(hits, corpus, queries, top, metric="ip"):
    indices, scores = brute_force(corpus, queries, top, metric)
    assert (hits.indices.dtype, hits.scores.dtype) == (np.int64, np.float32)
    np.testing.assert_array_equal(hits.indices, indices)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(hits.scores, scores.astype(np.float32), rtol=2e-7)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
