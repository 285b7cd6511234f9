import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorrelay as tr
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, REALS
from tests.support.device import sample
from tests.support.twins import FULL, check, dtypes, examples, shapes, twins

NARROW_FLOATS = ("float8_e4m3fn", "bfloat16", "float16")


def stable_order(host, axis, descending):
    values = host.astype("float64") if host.dtype.name in FLOATS else host
    ranks = np.searchsorted(np.unique(values), values)
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


@examples(60)
@given(data=st.data(), dtype=dtypes, shape=shapes(), descending=st.booleans())
def test_sorts_are_stable_either_way_with_nan_above_everything(ex, data, dtype, shape, descending):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, host = twins(data, ex, dtype, (*shape[:-1], shape[-1] * data.draw(st.sampled_from([1, 20]))))
    order = stable_order(host, axis, descending)
    check(ex, tr.argsort(x, axis=axis, descending=descending), order)
    check(ex, tr.sort(x, axis=axis, descending=descending), np.take_along_axis(host, order, axis))


def test_an_unstable_sort_still_sorts_and_no_axis_flattens(ex):
    host = sample("float64", (30, 20))
    x = ex.create_dn_tensor(host)
    check(ex, tr.argsort(x, None, stable=False), np.argsort(host, None))
    check(ex, tr.sort(x, None, stable=False, descending=True), np.sort(host, None)[::-1])


def exact(dtype, shape, seed):
    """Floats whose sums do not depend on the order, which a GPU chooses."""
    if dtype not in FLOATS:
        return sample(dtype, shape, seed)
    return np.array(np.random.default_rng(seed).choice([1, -2, 0.5, 3, 7, 1, np.inf, np.nan], shape), dtype)


@examples(30)
@given(
    data=st.data(),
    dtype=st.sampled_from([name for name in REALS if name not in NARROW_FLOATS]),
    shape=shapes(0),
    initial=st.booleans(),
)
def test_cumulative_sum_agrees_with_numpy(ex, data, dtype, shape, initial):
    x, host = twins(data, ex, dtype, shape, values=exact)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1)) if len(shape) > 1 else None
    expected = np.cumulative_sum(host, axis=axis, include_initial=initial)
    check(ex, tr.cumulative_sum(x, axis=axis, include_initial=initial), expected)


CASTS = [("int8", "int8"), ("float64", "int32"), ("bool", "bool"), ("bfloat16", None)]
WIDER = [(given, wanted) for given in REALS for wanted in REALS]


@pytest.mark.parametrize(("given", "dtype"), CASTS + WIDER * FULL)
def test_cumulative_sum_casts_first_then_wraps_integers_and_rounds_narrow_floats_once(ex, given, dtype):
    host = np.array([0, 1.5, 100, 100, 100, 1, 1, 1, 1]).astype(DTYPES[given])
    terms = host.astype("float64").astype(wanted := DTYPES[dtype or given])
    expected = np.cumsum(terms.astype("float32" if wanted.name in FLOATS else "int64")).astype(wanted)
    check(ex, tr.cumulative_sum(ex.create_dn_tensor(host), dtype=dtype), expected)


def test_long_sorts_and_sums_on_the_cpu_are_numpys_to_the_bit(cpu_ex):
    host = sample("float32", 300_001)
    x = cpu_ex.create_dn_tensor(host)
    check(cpu_ex, tr.cumulative_sum(x), np.cumsum(host))
    check(cpu_ex, tr.argsort(x), np.argsort(host, stable=True))


MISTAKES = {
    "needs axis=": tr.cumulative_sum,
    "dtype object is not supported": lambda x: tr.cumulative_sum(x, 0, dtype=object),
    r"sort: shape \(2, 3\) has no axis 2": lambda x: tr.sort(x, 2),
    r"argsort: shape \(\) has no axis -1": lambda x: tr.argsort(x[0, 0]),
    "x must be a DenseTensor": lambda x: tr.sort([2, 1]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_the_call(cpu_ex, message):
    with pytest.raises(tr.UsageError, match=message):
        MISTAKES[message](cpu_ex.zeros((2, 3)))
