"""Awkward values in awkward layouts, on the host and on a worker."""

import os

import numpy as np

from tensorrelay_workers.protocol.dtypes import COMPLEXES, DTYPES, FLOATS, REALS

LAYOUTS = {
    "plain": lambda x: x,
    "reversed": lambda x: x[::-1, ::-1],
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, 1::2],
    "row": lambda x: x[1],
    "column": lambda x: x[:, 2:3],
    "0-d": lambda x: x[1, 1, ...],
    "empty": lambda x: x[:0],
}


def awkward(dtype, shape, seed=0):
    """Few distinct values, so that there are ties, with the dtype's extremes among them."""
    if dtype in COMPLEXES:
        joined = awkward("float32", shape, seed).astype(dtype)
        joined.imag = awkward("float32", shape, seed + 1)
        return joined
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        pool = np.array([0.0, -0.0, 0.5, -1, 1, 2.5, -2.5, 3, 0.1, 100, np.inf, -np.inf, np.nan])
    elif dtype == "bool":
        pool = np.array([False, True])
    else:
        limits = np.iinfo(dtype)
        pool = np.array(
            [0, 1, 2, 3, 7, limits.max, limits.min, max(limits.min, -1), max(limits.min, -5)], dtype
        )
    return rng.choice(pool, shape).astype(DTYPES[dtype])


def operand(ex, chance, dtypes=REALS):
    """The same random view of a tensor and of a host array."""
    host = awkward(chance.choice(dtypes), (6, 6), chance.randrange(100))
    cut = LAYOUTS[chance.choice(list(LAYOUTS))]
    return cut(ex.create_dn_tensor(host)), cut(host)


def examples(few, many):
    """Each example compiles a kernel, so the default run takes few."""
    return range(many if os.environ.get("TENSORRELAY_TEST_FULL") else few)


def assert_close(actual, expected, ulps=4):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.name not in FLOATS:
        np.testing.assert_array_equal(actual, expected)
        return
    steps = {"float8_e4m3fn": 2**-3, "bfloat16": 2**-7, "float16": 2**-10}
    rtol = steps.get(expected.dtype.name) or ulps * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rtol, atol=1e-300)
