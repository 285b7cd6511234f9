import math
import os
import warnings
from unittest import mock

import numpy as np
import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.kernels.reduction import REDUCTIONS as TABLE
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, REALS
from tensorrelay_workers.protocol.fused import INPUT, MAX_INPUTS, MAX_SCALARS, REDUCTIONS, SCALAR, Node
from tests.support import device
from tests.support.cuda.rig import opened
from tests.support.device import sample
from tests.support.reductions import arrange, cases, operands, reduce

FULL = os.environ.get("TENSORRELAY_TEST_FULL") == "1"


def by_numpy(op, x, axes):
    """Floats are reduced in float64, so that the answer is the better one."""
    (moved,), params, _ = arrange([x], axes)
    split = x.ndim - params["reduced"]
    rows = moved.reshape((*moved.shape[:split], math.prod(moved.shape[split:])))
    with warnings.catch_warnings(action="ignore"):
        if x.dtype.name not in FLOATS:
            return np.asarray(getattr(np, op)(rows, axis=-1))
        answer = np.asarray(getattr(np, op)(np.ascontiguousarray(rows, np.float64), axis=-1))
        return answer.astype(x.dtype) if answer.dtype.kind == "f" else answer


def check(backend, op, x, axes):
    expected = by_numpy(op, x, axes)
    actual = reduce(backend, op, [x], axes, expected.dtype)
    where = f"{op} of {x.shape} {x.strides} over {axes}"
    if expected.dtype.name not in FLOATS:
        np.testing.assert_array_equal(actual, expected, where)
        return
    tolerance = 0 if op in ("min", "max") else {1: 0.13, 2: 0.008, 4: 3e-7, 8: 1e-12}[expected.itemsize]
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance, err_msg=where)


def values(op, dtype):
    """Makes arrays whose sums do not cancel, whose products stay in range, and whose extremes tie."""

    def make(shape):
        noise = np.random.default_rng(1).random(shape)
        if op in ("any", "all"):
            return np.array((noise < 0.05) == (op == "any")).astype(DTYPES[dtype])
        if dtype not in FLOATS:
            return np.array(sample(dtype, shape) | DTYPES[dtype].type(op == "prod"))
        if op == "prod":
            return np.array(np.exp((noise - 0.5) / 50)).astype(DTYPES[dtype])
        return np.array(np.round(noise * 200) / 199 if "arg" in op else noise).astype(DTYPES[dtype])

    return make


def test_the_table_has_every_reduction_of_the_protocol():
    assert set(TABLE) == {*REDUCTIONS, "softmax", "checksum"}


@pytest.mark.parametrize("op", REDUCTIONS)
def test_every_op_agrees_with_numpy_on_every_shape_and_axis(backend, op):
    for x, axes in cases(values(op, "float32"))["unit"]:
        check(backend, op, x, axes)


@pytest.mark.parametrize("op", REDUCTIONS if FULL else ["sum", "argmin"])
def test_any_strides_and_rank_will_do(backend, op):
    make = values(op, "float32")
    for x, axes in [*cases(make)["strided"], (make((3000,))[::-1], None)]:
        check(backend, op, x, axes)


MIXED = {
    "sum": ("bool", "int8", "float16"),
    "prod": ("uint16",),
    "mean": ("uint64",),
    "std": ("bfloat16",),
    "min": ("int64",),
    "max": ("float8_e4m3fn",),
    "argmin": ("uint8",),
    "argmax": ("int16",),
    "all": ("bool",),
}


@pytest.mark.parametrize(
    ("op", "dtype"), [(op, each) for op in REDUCTIONS for each in (REALS if FULL else MIXED.get(op, ()))]
)
def test_every_dtype_reduces_to_numpys_answer(backend, op, dtype):
    x = values(op, dtype)((67, 130))
    for axes in ((0,), (1,), None):
        check(backend, op, x, axes)
    check(backend, op, x[:, :5], (1,))
    if dtype not in (*FLOATS, "bool") and op.endswith(("min", "max")):
        for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max):
            check(backend, op, np.full(100, limit, dtype), None)


@pytest.mark.parametrize(
    ("op", "dtype", "output"),
    [("sum", "int8", "int8"), ("sum", "bool", "bool"), ("sum", "float32", "float64")],
)
def test_the_output_may_have_a_dtype_of_the_users_choice(backend, op, dtype, output):
    x = sample(dtype, (9, 256))
    x[0], x[1] = 0, 1
    expected = getattr(np, op)(x, axis=1, dtype=output)
    np.testing.assert_allclose(reduce(backend, op, [x], (1,), output), expected, 1e-13)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_nan_and_infinities_pass_on_as_in_numpy(backend, op):
    x = values(op, "float32")((8, 300))
    x[0, [130, 7, 299]] = np.nan
    x[1, [200, 17]] = np.inf
    x[2, [0, 290]] = -np.inf, np.inf
    x[3], x[4], x[5] = -np.inf, np.inf, np.nan
    x[6, [5, 299]] = np.inf, np.nan
    x[7], x[7, 1::2] = 0.0, -0.0
    for axes in ((0,), (1,), None):
        check(backend, op, x, axes)
    check(backend, op, x.T, None)
    check(backend, op, x.T.copy(), (0,))
    check(backend, op, x[:, 17:18].copy(), (1,))


@pytest.mark.parametrize("op", ["sum", "prod", "mean", "var", "std", "any", "all"])
def test_nothing_reduces_to_the_identity_or_nan(backend, op):
    x = np.ones((3, 4, 5), np.float32)
    for empty, axes in ((x[:, :0], (1,)), (x[:0], None), (x[:, :, :0], (0, 2)), (x[:0], (1,))):
        check(backend, op, empty, axes)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1.2e-7), ("float64", 4.5e-16)])
def test_long_sums_lose_no_more_than_a_rounding_or_two_on_any_axis(backend, dtype, error):
    x = np.full((400_000, 3), 0.1, dtype)
    x[:, 1] = np.random.default_rng(0).random(len(x))
    exact = [math.fsum(column) for column in x.T.tolist()]
    np.testing.assert_allclose(reduce(backend, "sum", [x], (0,), dtype), exact, error)
    np.testing.assert_allclose(reduce(backend, "sum", [x.T.copy()], (1,), dtype), exact, error)
    x[5] = np.inf, -np.inf, np.nan
    np.testing.assert_array_equal(reduce(backend, "sum", [x], (0,), dtype), x[5])


@pytest.mark.parametrize(("dtype", "mean", "error"), [("float32", 1e6, 2e-7), ("float64", 1e12, 1e-13)])
def test_a_large_mean_costs_a_variance_no_digits(backend, dtype, mean, error):
    x = (sample("float64", (20_000, 3)) + mean).astype(dtype)
    x[:, 2], x[1, :2] = mean + 0.1, x[0, :2] + 1
    exact = (x.astype(np.float64) - x[0]).T.copy().var(axis=1, ddof=1)
    np.testing.assert_allclose(reduce(backend, "var", [x], (0,), dtype, ddof=1), exact, error)
    np.testing.assert_allclose(reduce(backend, "var", [x.T.copy()], (1,), dtype, ddof=1), exact, error)
    np.testing.assert_array_equal(
        reduce(backend, "var", [x[:2]], (0,), dtype, ddof=2), [np.inf, np.inf, np.nan]
    )


def test_a_product_does_not_overflow_where_numpys_order_does_not(backend):
    x = np.stack(
        [np.arange(4096.0), np.tile([2.0**600, 2.0**-600], 2048), np.full(4096, -3.0), np.ones(4096)]
    )
    x[3, :4] = 5e-324, 2.0**1023, -(2.0**-1000), 2.0**-100
    expected = [0, 1, np.inf, 0]
    np.testing.assert_array_equal(reduce(backend, "prod", [x], (1,), "float64"), expected)
    np.testing.assert_array_equal(reduce(backend, "prod", [x[3:, :3]], (1,), "float64"), [-(2.0**-1051)])


DISTANCE = (
    Node(INPUT, "float32"),
    Node(INPUT, "int8"),
    Node("subtract", "float32", (0, 1), ("float32", "float32")),
    Node("multiply", "float32", (2, 2), ("float32", "float32")),
    Node(SCALAR, "float64"),
    Node("multiply", "float32", (3, 4), ("float32", "float32")),
)


@pytest.mark.parametrize("op", ["var", "argmin"])
def test_a_chain_with_broadcast_inputs_and_scalars_is_fused_in(backend, op):
    x, centres = sample("float32", (300, 1, 16)), sample("int8", (5, 16))
    unfused = np.square(x - centres) * np.float32(0.3)
    for axes in ((2,), (1,), (0,), (0, 2), None):
        expected = by_numpy(op, unfused, axes)
        actual = reduce(backend, op, [x, centres], axes, expected.dtype, nodes=DISTANCE, scalars=(0.3,))
        np.testing.assert_allclose(actual, expected, 2e-7)


def test_the_most_inputs_and_scalars_fit_a_launch(backend):
    nodes = [*[Node(INPUT, "int64")] * MAX_INPUTS, *[Node(SCALAR, "int64")] * MAX_SCALARS]
    for at in range(1, len(nodes)):
        nodes.append(Node("add", "int64", (len(nodes) - 1 if at > 1 else 0, at), ("int64", "int64")))
    inputs, scalars = [sample("int64", (4, 9), seed) for seed in range(MAX_INPUTS)], range(MAX_SCALARS)
    actual = reduce(backend, "sum", inputs, (1,), "int64", nodes=tuple(nodes), scalars=scalars)
    np.testing.assert_array_equal(actual, (sum(inputs) + sum(scalars)).sum(axis=1))


def test_sizes_never_change_the_kernel(backend):
    def kernels(shape, axes):
        views, params, _ = arrange([np.empty(shape, np.float32)], axes)
        out = np.empty(views[0].shape[: len(shape) - len(axes)], np.float32)
        return backend.prepare(device.describe("reduce", operands(views, out), op="sum", **params)).kernels

    sizes = (1, 2, 7, 64, 65, 3000)
    assert len({kernels((m, n), axes) for m in sizes for n in sizes for axes in ((0,), (1,), (0, 1))}) == 1


def test_the_number_of_threads_changes_no_bit():
    x = sample("float32", (1100, 3000))
    one, three = (open_backend("cpu", threads=threads, memory_limit=None) for threads in (1, 3))
    for axes in ((0,), (1,), None):
        device.assert_same_bits(*(reduce(each, "sum", [x], axes, "float32") for each in (one, three)))


def test_the_cases_take_the_double_through_one_launch_and_two_along_and_across():
    seen = set()
    with opened("cuda-double") as cuda, mock.patch.object(Device, "launch", autospec=True) as launch:
        for x, axes in cases(values("sum", "float32"))["unit"]:
            launch.reset_mock()
            reduce(cuda, "sum", [x], axes, "float32")
            seen.add((launch.call_count, axes == (0,)))
    assert seen == {(1, False), (1, True), (2, False), (2, True)}


def past_32_bits(backend):
    """Reduces the outer sum of two vectors, so no tensor is large."""
    n = (1 << 16) + 8
    rows, columns = np.zeros((n, 1), np.int8), np.zeros(n, np.int8)
    rows[-2], columns[-5] = 1, 1
    nodes = (Node(INPUT, "int8"), Node(INPUT, "int8"), Node("add", "int8", (0, 1), ("int8", "int8")))
    assert reduce(backend, "argmax", [rows, columns], None, "int64", nodes=nodes) == (n - 1) * n - 5
    assert reduce(backend, "sum", [rows + 1, columns], None, "int64", nodes=nodes) == n * n + 2 * n


@pytest.mark.parametrize("name", [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * FULL])
def test_counts_and_positions_are_exact_past_32_bits(name):
    if name == "cpu":
        past_32_bits(open_backend("cpu", threads=2, memory_limit=None))
    else:
        with opened(name) as cuda:
            past_32_bits(cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["sum", "var", "argmax"])
def test_a_gpu_reduces_tensors_that_fill_it(op):
    x = values(op, "float32")(1 << 24)
    with opened("cuda") as cuda:
        check(cuda, op, x, None)
        for columns in (4, 16, 4096, 1 << 20):
            for axis in (0, 1):
                check(cuda, op, x.reshape(-1, columns), (axis,))
        check(cuda, op, x.reshape(64, 64, -1), (0, 2))
