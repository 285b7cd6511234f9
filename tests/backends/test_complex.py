"""Complex kernels against NumPy and the array API standard. The CPU takes one dtype and CUDA the other."""

import numpy as np
import pytest

from tensorrelay_workers.backends.cuda.compiler import Nvrtc
from tensorrelay_workers.protocol.dtypes import COMPLEXES
from tests.backends.test_fused import FULL, pairs
from tests.backends.test_fused_nvrtc import source_of
from tests.support.cuda.rig import real_cupy
from tests.support.device import sample
from tests.support.fused_kernels import Fused, each_of, stacked
from tests.support.kernels import compiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FUNCTIONS = [
    *("sqrt", "exp", "log", "log2", "log10", "sinh", "cosh", "tanh", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
]
UNARY = ["abs", "conj", "negative", "round", "square", "reciprocal", "isnan", "isinf", "isfinite"]
BINARY = [
    *("add", "subtract", "multiply", "divide", "equal", "not_equal", "less", "greater_equal"),
    *("minimum", "maximum", "fmin", "fmax", "logical_and"),
]
INF, NAN = np.inf, np.nan
UNLIKE_NUMPY = [
    ("expm1", complex(1e-20, 1e-10), complex(5e-21, 1e-10)),
    ("expm1", complex(INF, 0), complex(INF, 0)),
    ("expm1", complex(-INF, NAN), complex(-1, 0)),
    ("log1p", complex(1e-20, 1e-10), complex(1.5e-20, 1e-10)),
    ("log1p", complex(-1, 0), complex(-INF, 0)),
    ("sign", complex(INF, NAN), complex(NAN, NAN)),
    ("sign", complex(3, -INF), complex(0, -1)),
    ("sign", complex(3, 4), complex(0.6, 0.8)),
    ("sign", 0j, 0j),
    ("exp2", complex(3, 0), complex(8, 0)),
]
"""With others of the same functions. NumPy loses the digits of the small ones, and some special cases."""


@pytest.fixture
def dtypes(backend):
    return COMPLEXES if FULL else [COMPLEXES[backend.name == "cpu"]]


def grid(dtype, sizes):
    parts = np.array([*sizes, *(-each for each in sizes)], dtype.real.numpy)
    z = np.empty(len(parts) ** 2, dtype.numpy)
    z.real, z.imag = pairs(parts)
    return np.concatenate([z, sample(dtype, 20)])


def assert_near(op, z, actual, expected, ulps=8):
    """Each part to within some ulp of the larger. Beside a NaN, the sign of an infinity is unspecified."""
    limits, parts = np.finfo(actual.dtype), [(actual.real, expected.real), (actual.imag, expected.imag)]
    size = np.maximum(*(np.where(np.isfinite(each), abs(each), 0) for _, each in parts))
    for ours, theirs in parts:
        ours, theirs = (np.where(np.isnan(expected), abs(each), each) for each in (ours, theirs))
        near = abs(ours - theirs) <= ulps * limits.eps * size + 2 * limits.smallest_subnormal
        wrong = ~(near | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
        assert not wrong.any(), f"{op} of {z[wrong][:3]} is {actual[wrong][:3]}, not {expected[wrong][:3]}"


def functions(z):
    program = Fused()
    x = program.input(z)
    return stacked(program, [program.op(op, x) for op in FUNCTIONS], z.dtype.name)


def test_functions_keep_to_their_branch_cuts_and_limits(backend, dtypes):
    for dtype in dtypes:
        limits = np.finfo(dtype.numpy)
        extremes = [limits.smallest_subnormal, np.log(limits.max) + 0.3, limits.max, INF, NAN]
        z = grid(dtype, [0.0, 1e-30, 1e-5, 0.5, 1, 1.5, 30, 1e10, *extremes])
        for op, actual in zip(FUNCTIONS, functions(z).run(backend), strict=True):
            expected = getattr(np, op)(z.astype(np.clongdouble)).astype(z.dtype)
            assert_near(op, z, actual, expected)
            signs = (np.signbit(each[np.isfinite(z)].view(limits.dtype)) for each in (actual, expected))
            np.testing.assert_array_equal(*signs, op)


def test_arithmetic_and_order_are_numpys(backend, dtypes):
    for dtype in dtypes:
        x, y = pairs(grid(dtype, [0.0, 1, 2.5, INF, NAN]))
        program = Fused()
        a, b = program.input(x), program.input(y)
        values = [program.op(op, *(a, b)[: 1 + (op in BINARY)]) for op in UNARY + BINARY]
        for op, actual in zip(UNARY + BINARY, each_of(backend, program, values, dtype), strict=True):
            expected = getattr(np, op)(*(x, y)[: 1 + (op in BINARY)]).astype(x.dtype)
            assert_near(op, x, actual, expected, 2)


def test_the_standard_decides_where_numpy_is_inexact(backend, dtypes):
    ops, given, wanted = zip(*UNLIKE_NUMPY, strict=True)
    for dtype in dtypes:
        program, z, names = Fused(), np.array(given, dtype.numpy), [*dict.fromkeys(ops)]
        x = program.input(z)
        rows = each_of(backend, program, [program.op(op, x) for op in names], dtype)
        actual = rows[[*map(names.index, ops)], range(len(ops))]
        np.testing.assert_allclose(
            *(np.array(each, z.dtype).view(z.real.dtype) for each in (actual, wanted)), 1e-6
        )


def test_whole_powers_are_products_and_others_go_by_the_logarithm(backend, dtypes):
    for dtype in dtypes:
        exponents = np.array([0, 1, 2, 3, -2, 13, 0.5, -1.5, 1 + 2j], dtype.numpy)
        x, y = (each.ravel() for each in np.meshgrid(grid(dtype, [0.0, 1, 2]), exponents))
        program = Fused()
        program.op("pow", program.input(x), program.input(y))
        actual = program.run(backend)
        assert_near("pow", x, actual, x**y, 16)
        assert (actual[(x == 1 + 2j) & (y == 13)] == (1 + 2j) ** 13).all()


def test_complex_functions_compile_for_a_gpu():
    program = Fused()
    z = program.input(np.zeros(8, np.complex128))
    program.astype(program.op("divide", program.op("exp", z), program.op("sqrt", z)), "complex64")
    assert b".text.fused\0" in compiled(Nvrtc(real_cupy(), "sm_90"), source_of(program))
