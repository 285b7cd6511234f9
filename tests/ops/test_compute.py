"""tensor_op, matmul and topk through the public API. The back ends' own suite covers their kernels."""

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay_workers.protocol.dtypes import DTYPES
from tests.support.device import TENSOR_OPS


def random(*shape, dtype="float32"):
    return np.random.default_rng(shape).uniform(1, 9, shape).astype(DTYPES[dtype])


@pytest.mark.parametrize("op", TENSOR_OPS)
def test_tensor_op_scales_before_the_op_and_broadcasts_both_inputs(ex, op):
    a, b, c = random(5, 1), random(7), random(5, 7)
    x, y, out = map(ex.create_dn_tensor, (a, b, c))
    ex.tensor_op(
        op, x, None if op in ("sqrt", "not") else y, out, alpha_1=2.5, alpha_2=np.float32(-3), beta=0.5
    )
    np.testing.assert_array_equal(
        ex.read(out).result(), TENSOR_OPS[op](2.5 * a, -3 * b) + 0.5 * c, strict=True
    )


def test_with_beta_zero_the_output_is_not_read_even_if_beta_is_a_tensor(ex):
    x = ex.create_dn_tensor(np.ones(3, "float32"))
    two, zero = ex.create_dn_tensor(np.float64(2)), ex.create_dn_tensor(np.int32(0))
    for beta in (0, zero):
        out = ex.create_dn_tensor(np.full(3, np.nan, "float32"))
        ex.tensor_op("add", x, x, out, alpha_1=two, beta=beta)
        assert ex.read(out).result().tolist() == [3] * 3


def test_the_sign_of_a_zero_scalar_counts(cpu_ex):
    x, out = cpu_ex.create_dn_tensor([1.0]), cpu_ex.create_dn_tensor([1.0])
    for zero in (0.0, -0.0):
        cpu_ex.tensor_op("mul", x, x, out, alpha_1=zero)
        assert np.signbit(cpu_ex.read(out).result()[0]) == np.signbit(zero)


def test_integers_wrap_and_large_scalars_stay_exact(ex):
    x = ex.create_dn_tensor(np.array([1, 3], "uint64"))
    ex.tensor_op("add", x, x, x, alpha_1=2**63 + 1, alpha_2=-2.0)
    assert ex.read(x).result().tolist() == [2**63 - 1, 2**63 - 3]


def test_overlapping_views_give_numpys_answer(ex):
    a = random(6, 6)
    x = ex.create_dn_tensor(a)
    ex.tensor_op("add", x.T[1:], x[:-1], x[1:], alpha_1=x[2, 2])
    a[1:] = a[2, 2] * a.T[1:] + a[:-1]
    np.testing.assert_array_equal(ex.read(x).result(), a)


def test_a_record_is_checked_once_and_runs_many_times(ex):
    x, one = ex.create_dn_tensor([0.0]), ex.create_dn_tensor([1.0])
    args = tr.TensorOpArgs("add", x, one, x, alpha_2=2)
    before = ex.stats().result().launches
    token = ()
    for _ in range(3):
        token = args.run(ex, after=token)
    for _ in range(3):
        args.run(ex)
    assert ex.read(x).result().tolist() == [12]
    assert ex.stats().result().launches == before + 6
    with pytest.raises(tr.UsageError, match="op must be one of"):
        tr.TensorOpArgs("sub", x, one, x)


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        ((3, 4), (4, 5)),
        ((4,), (4, 5)),
        ((3, 4), (4,)),
        ((4,), (4,)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((4,), (2, 4, 5)),
        ((3, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ],
)
def test_matmul_has_numpys_shapes(ex, lhs, rhs):
    a, b = random(*lhs), random(*rhs)
    c = np.ones_like(a @ b)
    x, y, out = map(ex.create_dn_tensor, (a, b, c))
    ex.matmul(x, y, out, alpha=2, beta=-1)
    np.testing.assert_allclose(ex.read(out).result(), 2 * (a @ b) - c, rtol=1e-5)


@pytest.mark.parametrize(
    ("by_row", "by_column"), [((4,), (4,)), ((4, 1), (1, 4)), ((), (1,)), ((2, 4, 1), (2, 1, 4))]
)
def test_scales_go_by_row_of_lhs_and_by_column_of_rhs(ex, by_row, by_column):
    a, b = random(2, 4, 4), random(4, 4, dtype="int8")
    rows, columns = random(*by_row), random(*by_column) + 1
    x, y, lhs_scale, rhs_scale = map(ex.create_dn_tensor, (a, b, rows, columns))
    out = ex.create_dn_tensor(shape=(2, 4, 4), dtype="float32")
    ex.matmul(x, y, out, lhs_scale=lhs_scale, rhs_scale=rhs_scale)
    expected = (a * (rows[:, None] if rows.ndim == 1 else rows)) @ (b * columns)
    np.testing.assert_allclose(ex.read(out).result(), expected, rtol=1e-5)


def test_int8_products_sum_in_int32(ex):
    x = ex.create_dn_tensor(np.full((2, 1000), -128, "int8"))
    out = ex.create_dn_tensor(shape=(2, 2), dtype="int32")
    ex.matmul(x, x.T, out)
    assert ex.read(out).result().tolist() == [[16_384_000] * 2] * 2


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_best_first_with_ties_to_the_lowest_index(ex, axis, largest):
    a = random(5, 9, 4).round()
    values, indices = ex.topk(ex.create_dn_tensor(a, on=1), 3, axis=axis, largest=largest)
    expected = np.argsort(-a if largest else a, axis, stable=True).take(range(3), axis)
    np.testing.assert_array_equal(ex.read(indices).result(), expected, strict=True)
    np.testing.assert_array_equal(
        ex.read(values).result(), np.take_along_axis(a, expected, axis), strict=True
    )


@pytest.mark.parametrize(("dtype", "value", "k"), [("int8", -128, 131_072), ("uint8", 255, 40_000)])
@pytest.mark.parametrize("into", ["float64", "int64"])
def test_a_long_product_of_8_bit_integers_does_not_wrap_in_a_wider_output(ex, dtype, value, k, into):
    x, out = ex.create_dn_tensor(np.full((1, k), value, dtype)), ex.zeros((1, 1), dtype=into)
    ex.matmul(x, x.T, out)
    assert ex.read(out).result().item() == k * value * value
