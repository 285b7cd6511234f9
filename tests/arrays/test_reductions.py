"""Reductions, products and quantisation against NumPy."""

import random

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._ops.reductions import result_dtype
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.fused import REDUCTIONS
from tests.support.values import assert_close, awkward, examples, operand

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("seed", examples(1, 25))
def test_a_reduction_gives_numpys_dtype_shape_and_values(ex, op, seed):
    chance = random.Random(f"{op} {seed}")
    x, host = operand(ex, chance, ("bool", "uint8", "int32", "float32", "float64"))
    axis = chance.choice([None, *range(-host.ndim, host.ndim)])
    keywords = {"axis": axis, "keepdims": chance.random() < 0.5}
    try:
        expected = np.asarray(getattr(np, op)(host, **keywords))
    except ValueError:
        with pytest.raises(tr.UsageError, match="has no elements"):
            getattr(tr, op)(x, **keywords)
    else:
        actual = np.asarray(getattr(x, op)(**keywords))
        assert_close(actual, expected, ulps=64)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_a_reductions_dtype_is_numpys_for_every_dtype(op):
    for name in set(DTYPES) - {"bfloat16", "float8_e4m3fn"}:
        assert result_dtype(op, name) == getattr(np, op)(np.ones(2, name)).dtype.name


def test_several_axes_a_dtype_and_a_correction(ex):
    host = np.random.default_rng(0).integers(-100, 100, (3, 4, 5), np.int8)
    x = ex.create_dn_tensor(host)
    for keywords in ({"axis": (2, 0), "keepdims": True}, {"axis": (), "dtype": "int8"}, {"dtype": "int8"}):
        assert_close(np.asarray(tr.sum(x, **keywords)), np.asarray(np.sum(host, **keywords)))
    assert_close(np.asarray(tr.std(x, 1, correction=1)), host.std(1, ddof=1))
    assert np.isinf(float(tr.var(x[0, 0], ddof=9)))


def test_softmax_along_any_axis_with_a_mask_fused_in(ex):
    host = np.random.default_rng(0).standard_normal((5, 7)).astype(np.float32) * 50
    x = ex.create_dn_tensor(host)
    for axis in (0, -1):
        masked = np.where(host > -40, host, -np.inf).astype(float)
        grown = np.exp(masked - masked.max(axis, keepdims=True))
        actual = np.asarray(tr.softmax(tr.where(x > -40, x, -np.inf), axis))
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, grown / grown.sum(axis, keepdims=True), rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64"])
def test_vecdot_broadcasts_all_but_its_axis(ex, dtype):
    a, b = (np.random.default_rng(0).integers(0, 30, shape).astype(dtype) for shape in ((4, 3), (2, 4, 1)))
    actual = tr.vecdot(ex.create_dn_tensor(a), ex.create_dn_tensor(b), axis=-2)
    assert_close(np.asarray(actual), np.vecdot(a, b, axis=-2))


@pytest.mark.parametrize(
    ("left", "right", "shapes"),
    [
        ("float32", "float32", ((2, 1, 3, 4), (5, 4, 2))),
        ("float32", "int8", ((4,), (4, 2))),
        ("int32", "float32", ((3, 4), (4,))),
        ("bool", "bool", ((3, 4), (4, 2))),
        ("uint64", "int64", ((4,), (4,))),
        ("uint8", "uint8", ((3, 0), (0, 2))),
        ("uint8", "int8", ((3, 4), (4, 2))),
    ],
)
def test_matmul_gives_numpys_dtype_shape_and_values(ex, left, right, shapes):
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(0, 120, shape).astype(name) for shape, name in zip(shapes, (left, right), strict=True)
    )
    assert_close(np.asarray(ex.create_dn_tensor(a) @ ex.create_dn_tensor(b)), np.asarray(a @ b))


def test_int8_by_int8_gives_int32_and_a_host_operand_is_uploaded(ex):
    a = awkward("int8", (3, 40))
    assert_close(np.asarray(a @ ex.create_dn_tensor(a, on=1).T), a.astype(np.int32) @ a.T)


@pytest.mark.parametrize(("dtype", "top", "step"), [("int8", 127, 0.5001), ("float8_e4m3fn", 448, 16)])
def test_quantize_is_symmetric_and_keeps_zero_rows(ex, dtype, top, step):
    host = np.random.default_rng(0).standard_normal((5, 40)).astype(np.float32)
    host *= np.float32([[1], [0], [1e30], [1e-30], [1]])
    host[4, 3] = np.inf
    q, scale = map(np.asarray, tr.quantize(ex.create_dn_tensor(host), axis=1, dtype=dtype))
    assert (q.dtype.name, scale.dtype, scale.shape) == (dtype, np.float32, (5, 1))
    wide = q.astype(np.float32)
    assert abs(wide[:4]).max(axis=1).tolist() == [top, 0, top, top]
    assert (abs(wide * scale - host)[:4] <= step * scale[:4]).all()
    assert np.isnan(scale[4]).all()


def test_a_quantised_matrix_goes_straight_into_matmul(ex):
    rng = np.random.default_rng(0)
    a, w = rng.standard_normal((3, 64), np.float32), rng.standard_normal((64, 5), np.float32)
    q, scale = tr.quantize(ex.create_dn_tensor(w), axis=0)
    out = ex.create_dn_tensor(shape=(3, 5))
    ex.matmul(ex.create_dn_tensor(a), q, out, rhs_scale=scale)
    np.testing.assert_allclose(np.asarray(out), a @ w, atol=0.25)


MISTAKES = {
    "has no axis 2": lambda x: x.sum(2),
    "names an axis twice": lambda x: x.mean((0, -2)),
    "have 3 and 2 along axis -1": lambda x: tr.vecdot(x, x.T),
    r"Did you mean rhs\.T": lambda x: x @ x,
    "both need a dimension": lambda x: x @ 2,
    "int8 or float8_e4m3fn": lambda x: tr.quantize(x, axis=0, dtype="int16"),
    "two names for one thing": lambda x: x.var(ddof=1, correction=1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_at_the_call(cpu_ex, message):
    with pytest.raises(tr.UsageError, match=message):
        MISTAKES[message](cpu_ex.create_dn_tensor(np.ones((2, 3))))
