import ml_dtypes
import numpy as np
import pytest

from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS
from tests.support import device
from tests.support.device import sample


def check(backend, lhs, rhs, out, *, lhs_scale=None, rhs_scale=None, alpha=1, beta=0):
    """Integers must be exact. Floats may be off by the accumulator's roundings and one to `out`."""
    options = {"lhs_scale": lhs_scale, "rhs_scale": rhs_scale, "alpha": alpha, "beta": beta}
    if out.dtype.name not in FLOATS:
        wide = alpha * (lhs.astype(np.int64) @ rhs.astype(np.int64)) + beta * out.astype(np.int64)
        device.matmul(backend, lhs, rhs, out, **options)
        np.testing.assert_array_equal(out, wide.astype(out.dtype))
        return
    left = lhs.astype(np.float64) * (1 if lhs_scale is None else lhs_scale[..., :, None])
    right = rhs.astype(np.float64) * (1 if rhs_scale is None else rhs_scale[..., None, :])
    old = beta * out.astype(np.float64) if beta else 0
    expected, weight = alpha * (left @ right) + old, abs(alpha) * (abs(left) @ abs(right)) + abs(old)
    device.matmul(backend, lhs, rhs, out, **options)
    summed = np.finfo(np.float64 if out.dtype == np.float64 else np.float32)
    stored = ml_dtypes.finfo(out.dtype)
    allowed = 16 * summed.eps * weight + float(stored.eps) * abs(expected) + float(stored.smallest_subnormal)
    assert (abs(out.astype(np.float64) - expected) <= allowed).all()


def matrices(dtypes, m, n, k, *, rhs_order="T", batch=()):
    rhs = sample(dtypes[1], (*batch, k, n), 1)
    if rhs_order == "T":
        rhs = rhs.swapaxes(-1, -2).copy().swapaxes(-1, -2)
    return sample(dtypes[0], (*batch, m, k)), rhs, sample(dtypes[2], (*batch, m, n), 2)


def scales(m, n):
    return {"lhs_scale": sample("float32", m, 3), "rhs_scale": sample("float32", n, 4)}


DENSE = ("float32", "float32", "float32")
QUANTISED = ("float32", "int8", "float32")
EXACT = ("int8", "int8", "int32")
SIZES = [(1, 1, 1), (1, 37, 70), (3, 66, 33), (8, 19, 16), (37, 1, 70), (41, 3, 7), (23, 35, 49)]


@pytest.mark.parametrize("rhs_order", "NT")
@pytest.mark.parametrize("dtypes", [DENSE, QUANTISED, ("int8", "float32", "float32"), EXACT], ids="-".join)
def test_few_and_many_rows_are_right_for_both_rhs_layouts(backend, dtypes, rhs_order):
    for m, n, k in SIZES:
        check(backend, *matrices(dtypes, m, n, k, rhs_order=rhs_order), alpha=3, beta=-2)
        check(backend, *matrices(dtypes, m, n, k, rhs_order=rhs_order))


@pytest.mark.parametrize(
    "dtypes",
    [
        ("float64", "float64", "float64"),
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "float32"),
        ("float8_e4m3fn", "float8_e4m3fn", "bfloat16"),
        ("float32", "float64", "float64"),
        ("uint8", "int8", "int32"),
        ("int8", "int8", "int8"),
        ("int16", "int32", "int64"),
    ],
    ids="-".join,
)
def test_operands_may_have_any_dtypes(backend, dtypes):
    for m, n, k in [(2, 21, 45), (19, 21, 45)]:
        check(backend, *matrices(dtypes, m, n, k), alpha=3, beta=-2)


@pytest.mark.parametrize("dtypes", [DENSE, QUANTISED, ("int8", "int8", "float32")], ids="-".join)
def test_scales_apply_to_rows_of_lhs_and_columns_of_rhs(backend, dtypes):
    for m, n in [(2, 40), (20, 33), (33, 2)]:
        check(backend, *matrices(dtypes, m, n, 48), **scales(m, n), alpha=0.5, beta=2)
        check(backend, *matrices(dtypes, m, n, 48), **scales(1, 1))
    check(backend, *matrices(dtypes, 2, 40, 48), rhs_scale=sample("float32", 80)[::-2])


@pytest.mark.parametrize("m", [1, 17])
@pytest.mark.parametrize("rhs_order", "NT")
def test_int8_sums_are_exact_at_the_ends_of_the_range(backend, m, rhs_order):
    for left, right in [(-128, -128), (-128, 127), (127, 127)]:
        lhs, rhs, out = matrices(EXACT, m, 20, 1100, rhs_order=rhs_order)
        lhs[...], rhs[...] = left, right
        check(backend, lhs, rhs, out)


@pytest.mark.parametrize("m", [1, 17])
def test_small_floats_sum_in_float32(backend, m):
    ones = np.ones((m, 3000), np.float16)
    out = np.zeros((m, m), np.float16)
    device.matmul(backend, ones, ones.copy().T, out)
    assert (out == 3000).all()


@pytest.mark.parametrize("dtypes", [DENSE, QUANTISED], ids="-".join)
def test_with_beta_zero_the_old_output_is_not_read(backend, dtypes):
    for m in (1, 20):
        lhs, rhs, out = matrices(dtypes, m, 20, 9)
        out[...] = np.nan
        check(backend, lhs, rhs, out, alpha=2)


@pytest.mark.parametrize("m", [3, 20])
def test_nan_and_infinity_reach_only_their_own_row_and_column(backend, m):
    lhs, rhs, out = matrices(("float16", "float16", "float16"), m, 21, 13)
    lhs[1, 12], rhs[0, 20] = np.nan, np.inf
    device.matmul(backend, lhs, rhs, out)
    poisoned = (np.arange(m) == 1)[:, None] | (np.arange(21) == 20)
    np.testing.assert_array_equal(~np.isfinite(out), poisoned)


CUTS = {
    "window": lambda a, rows, columns: a[3 : 3 + rows, 1 : 1 + columns],
    "transposed": lambda a, rows, columns: a[:columns, :rows].T,
    "stepped": lambda a, rows, columns: a[: 2 * rows : 2, : 2 * columns : 2],
    "reversed": lambda a, rows, columns: a[rows:0:-1, columns:0:-1],
}


@pytest.mark.parametrize("dtypes", [DENSE, EXACT], ids="-".join)
@pytest.mark.parametrize("m", [2, 18])
def test_any_strides_are_read_and_written(backend, dtypes, m):
    cuts = list(CUTS.values())
    for turn, left in enumerate(cuts):
        for step, right in enumerate(cuts):
            lhs, rhs, out = matrices(dtypes, 48, 48, 48, rhs_order="N")
            written = cuts[(turn + step) % len(cuts)]
            check(backend, left(lhs, m, 22), right(rhs, 22, 20), written(out, m, 20), beta=1)


@pytest.mark.parametrize("dtypes", [DENSE, QUANTISED], ids="-".join)
@pytest.mark.parametrize("m", [1, 3, 11])
def test_batches_broadcast_as_in_numpy(backend, dtypes, m):
    for lhs_batch, rhs_batch in [
        ((2, 3), (2, 3)),
        ((2, 3), ()),
        ((), (2, 3)),
        ((2, 1), (3,)),
        ((3,), (2, 1)),
    ]:
        lhs = sample(dtypes[0], (*lhs_batch, m, 17))
        rhs = sample(dtypes[1], (*rhs_batch, 10, 17)).swapaxes(-1, -2)
        factors = scales((*lhs_batch, m), (*rhs_batch, 10))
        check(backend, lhs, rhs, sample("float32", (2, 3, m, 10)), **factors, beta=1)
        check(backend, lhs, rhs, sample("float32", (2, 3, m + 1, 10))[:, :, 1:], **scales(m, (2, 3, 10)))


@pytest.mark.parametrize("dtypes", [DENSE, EXACT], ids="-".join)
def test_empty_products_work_and_an_empty_sum_is_zero(backend, dtypes):
    for m, n, k in [(0, 3, 4), (3, 0, 4), (3, 4, 0), (12, 12, 0)]:
        check(backend, *matrices(dtypes, m, n, k))
        check(backend, *matrices(dtypes, m, n, k), beta=2)
    check(backend, *matrices(dtypes, 2, 3, 4, batch=(0,)))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_output_may_overlap_any_input(backend, dtype):
    square = sample(dtype, (24, 24))
    check(backend, square, square.T, square, beta=1)
    check(backend, square[:12], sample(dtype, (24, 24), 1), square[6:18])
    if DTYPES[dtype].kind == "f":
        check(backend, *matrices(DENSE, 24, 24, 5)[:2], square, lhs_scale=square[:, 0], rhs_scale=square[0])
