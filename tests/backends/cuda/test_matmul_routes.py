"""Every way that a matmul can go on a GPU, at sizes that cross the edges of tiles, lines and slabs."""

from unittest import mock

import numpy as np
import pytest

from tensorrelay_workers.backends.cuda import device
from tensorrelay_workers.backends.cuda.matmul import cublas, library
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS
from tests.support.cuda.rig import kernel_names
from tests.support.device import matmul

DOT, AXPY, TILED, FINISH = "matmul_dot", "matmul_axpy", "matmul_tiled", "matmul_finish"
WIDEN, FLOAT8 = "matmul_widen", "float8_e4m3fn"


def whole_numbers(dtype, *shape, seed=0):
    """Their products and sums are exact in any order, so results are compared bit for bit."""
    low, high = {"int8": (-128, 128), "uint8": (0, 256)}.get(dtype, (-4, 5))
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(DTYPES[dtype])


def scales(*shape):
    return np.float32(2) ** whole_numbers("float32", *shape, seed=1)


def check(backend, lhs, rhs, out, *, lhs_scale=None, rhs_scale=None, alpha=1, beta=0):
    """Gives the names of the kernels in the op's plan."""
    wide = np.float64 if out.dtype.name in FLOATS else np.int64
    expected = alpha * lhs.astype(wide) @ rhs.astype(wide)
    if lhs_scale is not None:
        expected = expected * lhs_scale[..., None]
    if rhs_scale is not None:
        expected = expected * rhs_scale[..., None, :]
    with np.errstate(over="ignore"):
        expected = (expected + (beta * out.astype(wide) if beta else 0)).astype(out.dtype)
    with kernel_names(backend) as names:
        matmul(backend, lhs, rhs, out, lhs_scale=lhs_scale, rhs_scale=rhs_scale, alpha=alpha, beta=beta)
    np.testing.assert_array_equal(out.astype(wide), np.broadcast_to(expected, out.shape).astype(wide))
    return names


def poisoned(dtype, *shape):
    return np.full(shape, np.nan, DTYPES[dtype])


LAYOUTS = {
    "rows": lambda dtype, r, c: whole_numbers(dtype, r, c),
    "columns": lambda dtype, r, c: whole_numbers(dtype, c, r).T,
    "padded rows": lambda dtype, r, c: whole_numbers(dtype, r + 2, c + 3)[1:-1, 1:-2],
    "padded columns": lambda dtype, r, c: whole_numbers(dtype, c, r + 5)[:, 5:].T,
    "stepped": lambda dtype, r, c: whole_numbers(dtype, 2 * r, 3 * c)[::2, ::3],
    "reversed": lambda dtype, r, c: whole_numbers(dtype, r, c)[::-1, ::-1],
}


@pytest.mark.parametrize("out", LAYOUTS)
def test_cublas_gives_numpys_answer_for_every_layout_of_each_matrix(cuda, out):
    for m, k, n in ((5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1), (1, 1, 1)):
        for lhs in LAYOUTS.values():
            for rhs in LAYOUTS.values():
                matrices = lhs("float32", m, k), rhs("float32", k, n), LAYOUTS[out]("float32", m, n)
                assert set(check(cuda, *matrices, alpha=2, beta=-3)) <= {"copy", FINISH}


@pytest.mark.parametrize("layout", ["rows", "columns", "padded rows", "padded columns"])
@pytest.mark.parametrize(
    ("operands", "out"),
    [("float32",) * 2, ("float64",) * 2, ("float16",) * 2, ("bfloat16",) * 2, ("bfloat16", "float32")],
)
def test_a_dense_gemm_needs_no_kernel_and_no_copy(cuda, operands, out, layout):
    make = LAYOUTS[layout]
    assert check(cuda, make(operands, 9, 8), make(operands, 8, 6), make(out, 9, 6), beta=1) == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_floats_sum_in_float32(cuda, dtype):
    lhs, rhs = np.ones((2, 8194), DTYPES[dtype]), np.ones((8194, 2), DTYPES[dtype])
    rhs[4097:-1] = -1
    check(cuda, lhs, rhs, poisoned(dtype, 2, 2))


def test_float32_keeps_the_bits_that_tf32_would_drop(cuda):
    lhs = np.eye(256, dtype="float32") * np.float32(1 + 2**-20)
    check(cuda, lhs, np.eye(256, dtype="float32"), poisoned("float32", 256, 256))


@pytest.mark.parametrize("rhs_dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        (lambda make: make(6, 3, 4), lambda make: make(6, 4, 8)),
        (lambda make: make(2, 3, 3, 4), lambda make: make(4, 8)),
        (lambda make: make(5, 1, 4), lambda make: make(4, 8)),
        (lambda make: make(3, 4), lambda make: make(2, 3, 4, 8)),
        (lambda make: make(2, 1, 3, 4), lambda make: make(3, 4, 8)),
        (lambda make: make(4, 3, 4)[::-1], lambda make: make(4, 4, 8)),
        (lambda make: make(3, 4, 4).transpose(1, 0, 2), lambda make: make(4, 8)),
        (lambda make: make(40, 1, 3, 4), lambda make: make(2, 4, 8)),
    ],
)
def test_batches_broadcast_as_in_numpy(cuda, monkeypatch, lhs, rhs, rhs_dtype):
    monkeypatch.setattr(library, "MAX_BATCHES", 4)
    a = lhs(lambda *shape: whole_numbers("float32", *shape))
    b = rhs(lambda *shape: whole_numbers(rhs_dtype, *shape))
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    check(cuda, a, b, poisoned("float32", *shape))
    given = {"lhs_scale": scales(*a.shape[:-1]), "rhs_scale": scales(*b.shape[:-2], b.shape[-1])}
    check(cuda, a, b, whole_numbers("float32", *shape), beta=2, **given)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_scaled_products_pass_through_slabs_of_bounded_size(cuda, monkeypatch, dtype):
    monkeypatch.setattr(library, "SLAB_ELEMENTS", 1024)
    lhs, rhs, out = whole_numbers(dtype, 70, 32), whole_numbers(dtype, 103, 32).T, scales(70, 103)
    given = {"lhs_scale": scales(70), "rhs_scale": scales(103)}
    inputs = sum(each.nbytes for each in (lhs, rhs, out, *given.values()))
    cuda.memory_limit = inputs + 4 * 1024
    assert FINISH in check(cuda, lhs, rhs, out, alpha=0.5, **given)


def test_int8_columns_that_cublas_refuses_go_to_the_tiled_kernel(doubled, gpu):
    lhs, rhs = whole_numbers("int8", 20, 32), whole_numbers("int8", 35, 32).T
    check(doubled, lhs, rhs, whole_numbers("int32", 20, 35), alpha=3, beta=5)
    assert list(gpu.launched) == ["cublasLt", FINISH, TILED]


@pytest.mark.parametrize("out", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("lhs_scale", "rhs_scale", "finished"),
    [(None, None, False), (1, 1, False), (None, 1, False), (32, 48, False), (32, 1, True), (None, 48, True)],
)
def test_float8_goes_to_cublaslt_with_the_scales_that_its_epilogue_has(
    doubled, gpu, out, lhs_scale, rhs_scale, finished
):
    lhs, rhs = whole_numbers(FLOAT8, 32, 16), whole_numbers(FLOAT8, 48, 16).T
    given = {
        name: np.broadcast_to(scales(count), length)
        for name, count, length in (("lhs_scale", lhs_scale, 32), ("rhs_scale", rhs_scale, 48))
        if count
    }
    check(doubled, lhs, rhs, whole_numbers(out, 32, 48), alpha=2, beta=-1, **given)
    assert list(gpu.launched) == ["cublasLt", *[FINISH] * finished]


def test_a_cublaslt_that_knows_no_vectors_of_scales_still_does_the_products(doubled, gpu):
    libraries = doubled._device.cupy._libraries
    libraries["cublasLt"].knows_vectors = False
    lhs, rhs = whole_numbers(FLOAT8, 32, 16), whole_numbers(FLOAT8, 35, 16).T
    check(doubled, lhs, rhs, poisoned("float32", 32, 35), lhs_scale=scales(32), rhs_scale=scales(35))
    assert list(gpu.launched) == ["cublasLt", FINISH, TILED]


@pytest.mark.parametrize(
    ("lhs", "rhs", "layout"),
    [("bfloat16", "int8", "columns"), ("uint8", "float16", "stepped"), (FLOAT8, FLOAT8, "padded rows")],
)
def test_a_narrow_operand_reaches_tensor_cores_a_bounded_panel_at_a_time(cuda, monkeypatch, lhs, rhs, layout):
    monkeypatch.setattr(library, "PANEL_ELEMENTS", 1024)
    a, b, out = LAYOUTS[layout](lhs, 70, 27), LAYOUTS[layout](rhs, 27, 200), poisoned("float32", 70, 200)
    with mock.patch.object(cuda, "scratch", wraps=cuda.scratch) as scratch:
        names = check(cuda, a, b, out)
    assert set(names) - {"copy"} == {WIDEN}
    # The 16-bit operand is copied if it has no unit stride.
    assert (
        max(call.args[0] for call in scratch.call_args_list if call.args[0] != 2 * b.size or rhs == "int8")
        <= 2048
    )
    check(cuda, a, b, whole_numbers("float32", 70, 200), rhs_scale=scales(200), beta=2)


def test_sizes_past_cublass_ints_go_to_a_generated_kernel(cuda, monkeypatch):
    monkeypatch.setattr(cublas, "MAX_SIZE", 30)
    lhs, rhs = whole_numbers("float32", 2, 31), whole_numbers("float32", 31, 4)
    assert check(cuda, lhs, rhs, poisoned("float32", 2, 4)) == [AXPY]
    far_apart = whole_numbers("float32", 2, 31)[:, :4]
    assert check(cuda, far_apart, rhs[:4], poisoned("float32", 2, 4)) == ["copy"]


@pytest.mark.parametrize(
    ("lhs", "rhs", "out", "m", "k", "n", "along_k", "kernel"),
    [
        ("int8", "int8", "float32", 1, 384, 301, True, DOT),
        ("int8", "int8", "float32", 7, 2064, 37, True, DOT),
        ("int8", "int8", "int32", 3, 37, 130, True, DOT),
        ("float32", "int8", "float32", 1, 400, 131, True, DOT),
        ("float16", "float8_e4m3fn", "bfloat16", 16, 48, 50, True, DOT),
        ("float64", "int8", "float64", 2, 24, 9, True, DOT),
        ("int8", "float32", "float32", 300, 64, 2, False, DOT),
        ("float32", "int8", "float32", 1, 100, 136, False, AXPY),
        ("int8", "uint8", "int16", 6, 33, 67, False, AXPY),
        ("float32", "int8", "float32", 130, 48, 133, True, TILED),
        ("bfloat16", "int16", "float16", 129, 21, 132, False, TILED),
        ("int8", "int8", "float32", 17, 35, 18, True, TILED),
        ("int16", "int64", "int64", 65, 18, 70, False, TILED),
        ("float32", "int8", "float32", 20, 0, 20, False, TILED),
    ],
)
def test_each_generated_kernel_gives_numpys_answer(
    cuda, monkeypatch, lhs, rhs, out, m, k, n, along_k, kernel
):
    a, b = whole_numbers(lhs, m, k), LAYOUTS["columns" if along_k else "rows"](rhs, k, n)
    given = {"lhs_scale": scales(m), "rhs_scale": scales(n) / 1024} if out in FLOATS else {}
    blank = poisoned(out, m, n) if out in FLOATS else whole_numbers(out, m, n)
    assert check(cuda, a, b, blank, **given) == [kernel]
    # Again on a grid that is shorter than the work.
    monkeypatch.setattr(device, "MAX_BLOCKS", 1)
    check(cuda, a, b, whole_numbers(out, m, n), alpha=-2, beta=0 if out in FLOATS else 3, **given)


@pytest.mark.parametrize("m", [3, 33])
@pytest.mark.parametrize("layout", ["columns", "padded rows", "padded columns", "stepped", "reversed"])
def test_generated_kernels_take_any_strides(cuda, layout, m):
    make = LAYOUTS[layout]
    check(cuda, make("float32", m, 21), make("int8", 21, 40), make("float32", m, 40), beta=2)


@pytest.mark.parametrize("m", [3, 33])
def test_lines_stop_at_the_end_of_an_aligned_row(cuda, m):
    lhs = whole_numbers("float32", m, 48)
    lhs[:, 37:] = np.nan
    for rhs in (whole_numbers("int8", 19, 48)[:, :37].T, whole_numbers("int8", 37, 32)[:, :19]):
        check(cuda, lhs[:, :37], rhs, poisoned("float32", m, 19))


def test_int8_sums_are_exact_beyond_float32(cuda):
    lhs, rhs = np.full((1, 4100), 127, "int8"), np.full((3, 4100), -127, "int8")
    rhs[:, 0] = 1, 2, 3
    check(cuda, lhs, rhs.T, np.zeros((1, 3), "int32"))


def scattered(rng, values):
    """The same values at random strides: axes in any order, with gaps, some running backwards."""
    order = rng.permutation(values.ndim)
    pads = rng.choice([0, 0, 0, 1, 4], values.ndim)
    room = np.zeros([values.shape[axis] + pads[axis] for axis in order], values.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(pad, None) for pad in pads)]
    view = view[tuple(slice(None, None, rng.choice([1] * 7 + [-1])) for _ in pads)]
    view[...] = values
    return view


@pytest.mark.parametrize(("lhs", "rhs"), [("float32", "float32"), ("int8", "int8"), (FLOAT8, FLOAT8)])
def test_random_batches_strides_and_scales_give_numpys_answer(cuda, monkeypatch, lhs, rhs):
    monkeypatch.setattr(library, "SLAB_ELEMENTS", 512)
    monkeypatch.setattr(library, "PANEL_ELEMENTS", 1024)
    rng = np.random.default_rng(0)
    for _ in range(60):
        batch = rng.integers(1, 4, rng.integers(3))
        m, k, n = rng.choice([20, 32, 48] if lhs == FLOAT8 else [1, 3, 20, 36], 3)
        shapes = (m, k), (k, n), (m,), (n,)
        a, b, a_scale, b_scale = (
            (*np.where(rng.random(len(batch)) < 0.5, batch, 1), *each) for each in shapes
        )
        given = {"lhs_scale": scattered(rng, scales(*a_scale)), "rhs_scale": scattered(rng, scales(*b_scale))}
        operands = scattered(rng, whole_numbers(lhs, *a)), scattered(rng, whole_numbers(rhs, *b, seed=2))
        out = scattered(rng, whole_numbers("float32", *batch, m, n))
        scaled = lhs == "int8" or rng.random() < 0.5
        check(cuda, *operands, out, **given if scaled else {"beta": 2})
