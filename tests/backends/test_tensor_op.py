import numpy as np
import pytest

from tensorrelay_workers.protocol.dtypes import FLOATS, REALS
from tests.support import device
from tests.support.device import TENSOR_OPS, assert_same_bits, sample


def formula(op, x, y, out, alpha_1=1, alpha_2=1, beta=0):
    name = out.dtype.name
    wide = np.dtype("float32" if name in FLOATS[:3] else "int64" if name == "bool" else name)
    with np.errstate(all="ignore"):
        a1, a2, b = (np.asarray(scalar).astype(wide) for scalar in (alpha_1, alpha_2, beta))
        value = TENSOR_OPS[op](a1 * x.astype(wide), None if y is None else a2 * y.astype(wide))
        if b != 0:
            value = value + b * out.astype(wide)
        return np.broadcast_to(value, out.shape).astype(out.dtype)


def check(backend, op, x, y, out, *scalars):
    y = None if op in ("sqrt", "not") else y
    expected = formula(op, x, y, out, *scalars)
    device.tensor_op(backend, op, x, y, out, *scalars)
    assert_same_bits(out, expected)


def three(dtype, shape):
    return [sample(dtype, shape, seed) for seed in range(3)]


@pytest.mark.parametrize("dtype", REALS)
def test_every_dtype_gives_the_bits_of_the_numpy_formula(backend, dtype):
    scalars = (0.3, -1.7, 0.9) if dtype in FLOATS else (1, 1, 1) if dtype == "bool" else (-3, 2**62 + 77, 5)
    check(backend, "add", *three(dtype, 1031), *scalars)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, dtype) for op in ("mul", "min", "max", "not") for dtype in ("float32", "int8")]
    + [("sqrt", "float32"), ("sqrt", "float64"), ("mul", "uint16"), ("max", "uint64"), ("not", "bool")],
)
def test_scaling_comes_before_the_op(backend, op, dtype):
    scalars = (0.3, -1.7, 0.9) if dtype in FLOATS else (1, 1, 1) if dtype == "bool" else (-3, 7, 5)
    check(backend, op, *three(dtype, 517), *scalars)


@pytest.mark.parametrize("op", TENSOR_OPS)
def test_nan_infinity_and_subnormals_behave_as_in_numpy(backend, op):
    special = np.array([np.nan, np.inf, -np.inf, 0, 1e-45, -1e-40, 3e38, -1, 2], np.float32)
    x, y = (grid.copy() for grid in np.meshgrid(special, special))
    check(backend, op, x, y, np.zeros_like(x), 1, 1, 1)


def test_a_scalar_beyond_float32_becomes_infinite(backend):
    check(backend, "add", *three("float32", 9), 1e300, 1, 1)


@pytest.mark.parametrize("beta", [0, 1e-60, np.zeros((), np.float32)], ids=["number", "underflow", "tensor"])
def test_with_beta_zero_nothing_of_the_old_output_gets_through(backend, beta):
    x = np.array([1, -0.0, 3] * 11, np.float32)
    out = np.array([np.nan, 1, np.inf] * 11, np.float32)
    device.tensor_op(backend, "add", x, x.copy(), out, 1, 1, beta)
    assert_same_bits(out, x + x)


@pytest.mark.parametrize(
    ("dtype", "kinds"), [("float32", ("float64", "int8", "bfloat16")), ("int16", ("bool", "int64", "uint8"))]
)
def test_scalars_may_be_0d_tensors_of_other_dtypes(backend, dtype, kinds):
    scalars = [sample(kind, 5, seed=7)[3, ...] for kind in kinds]
    check(backend, "add", *three(dtype, (7, 12)), *scalars)


def test_every_length_is_finished_to_its_last_element(backend):
    for dtype in ("int8", "float32"):
        for length in (*range(1, 20), 31, 32, 33, 127, 129, 257):
            x, y, out = three(dtype, 300)
            check(backend, "add", x[:length], y[:length], out[:length], 2, 3, 4)


VIEWS = {
    "dense": lambda a: a.reshape(-1)[:192].reshape(4, 6, 8),
    "window": lambda a: a[1:5, 2:8, 4:12],
    "unaligned": lambda a: a[:4, :6, 1:9],
    "half_aligned": lambda a: a[:4, :6, 2:10],
    "stepped": lambda a: a[:8:2, :12:2, ::2],
    "reversed": lambda a: a[4:0:-1, 6:0:-1, 7::-1],
    "transposed": lambda a: a[:8, :6, :4].T,
}


@pytest.mark.parametrize("written", VIEWS)
def test_any_strides_are_read_and_written(backend, written):
    for first in VIEWS.values():
        for second in (first, VIEWS["dense"]):
            x, y, out = three("float32", (8, 12, 16))
            check(backend, "add", first(x), second(y), VIEWS[written](out), 2, 3, 4)


def test_a_transposed_input_is_right_across_many_blocks(backend):
    x, y, out = sample("float32", (3, 301, 150)), *three("float32", (3, 150, 301))[1:]
    check(backend, "add", x.swapaxes(1, 2), y, out, 2, 3, 4)


@pytest.mark.parametrize("shape", [(), (1,), (20,), (5, 1), (3, 1, 20), (3, 5, 1)])
def test_both_inputs_broadcast(backend, shape):
    small, (whole, _, out) = sample("float32", shape, 9), three("float32", (3, 5, 20))
    check(backend, "add", small, whole, out, 2, 3, 4)
    check(backend, "add", whole, small, out, 2, 3, 4)
    check(backend, "add", small, small, out, 2, 3, 4)


def test_many_dims_that_do_not_merge_are_walked(backend):
    x, y, out = three("float32", (3,) * 7)
    cut = (slice(0, 2),) * 7
    check(backend, "add", x[cut].T, y[cut], out[cut], 2, 3, 4)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1, 1)])
def test_empty_and_0d_tensors_work(backend, shape):
    check(backend, "add", *three("float32", shape), 2, 3, 4)


OVERLAPS = {
    "first_in_place": lambda a, b: (a, b, a),
    "second_in_place": lambda a, b: (b, a, a),
    "all_the_same": lambda a, b: (a, a, a),
    "shifted_forwards": lambda a, b: (a.reshape(-1)[:-1], a.reshape(-1)[1:], a.reshape(-1)[1:]),
    "shifted_backwards": lambda a, b: (a[1:], b[1:], a[:-1]),
    "reversed": lambda a, b: (a[::-1, ::-1], b, a),
    "transposed": lambda a, b: (a.T, a, a),
    "own_row_and_column": lambda a, b: (a[3], a[:, 5:6], a),
    "interleaved": lambda a, b: (a[:, ::2], b[:, ::2], a[:, 1::2]),
}


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_any_overlap_gives_numpys_answer(backend, overlap):
    check(backend, "add", *OVERLAPS[overlap](*three("float32", (40, 40))[:2]), 2, 3, 4)


def test_a_scalar_inside_the_output_is_taken_as_it_was(backend):
    x, y, out = three("float32", 700)
    check(backend, "add", x, y, out, out[0, ...], 1, out[350, ...])


def test_sizes_and_scalars_do_not_change_the_kernel(backend):
    def kernels(shape):
        x, y, out = three("float32", shape)
        tensors = {"input_1": (x, device.READ), "input_2": (y, device.READ), "output": (out, device.WRITE)}
        return backend.prepare(device.describe("tensor_op", tensors, op="add")).kernels

    assert len({kernels(shape) for shape in [(), 1, 7, 4096, (3, 5), (2, 3, 4, 5, 6)]}) == 1
