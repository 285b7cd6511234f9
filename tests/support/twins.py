"""A tensor and a NumPy array with the same values and strides, for NumPy to give the answer."""

import os

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import tensorrelay as tr
from tensorrelay_workers.protocol.dtypes import FLOATS, REALS
from tests.support.device import assert_same_bits, sample

FULL = bool(os.environ.get("TENSORRELAY_TEST_FULL"))

dtypes = st.sampled_from(list(REALS))


def examples(count):
    return settings(
        max_examples=count * (10 if FULL else 1),
        deadline=None,
        derandomize=not FULL,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def shapes(least=1, most=3):
    return st.lists(st.sampled_from([3, 2, 4, 1, 5, 3, 2, 0]), min_size=least, max_size=most).map(tuple)


def awkward(dtype, shape, seed):
    """With ties, and for floats both zeros, infinities and NaN."""
    pool = sample(dtype, 6, seed)
    if dtype in FLOATS:
        pool = np.append(pool, np.array([0.0, -0.0, np.inf, -np.inf, np.nan]).astype(pool.dtype))
    return np.array(np.random.default_rng(seed).choice(pool, shape), pool.dtype)


def twins(data, ex, dtype, shape, *, values=awkward, writable=False):
    """Each axis runs forwards, backwards, in steps or, unless `writable`, repeats; perhaps transposed."""
    steps = [data.draw(st.sampled_from([1, -1, 2] if writable else [1, -1, 2, 0])) for _ in shape]
    whole = [extent * abs(step) if step else 1 for extent, step in zip(shape, steps, strict=True)]
    flip = data.draw(st.booleans())
    host = values(dtype, tuple(whole[::-1] if flip else whole), data.draw(st.integers(0, 99)))
    key = (*(slice(None, None, step or 1) for step in steps), ...)
    tensor, host = ((each.T if flip else each)[key] for each in (ex.create_dn_tensor(host), host))
    return (tensor, host) if writable else (tr.broadcast_to(tensor, shape), np.broadcast_to(host, shape))


def check(ex, tensor, expected):
    assert_same_bits(ex.read(tensor).result(), np.asarray(expected))
