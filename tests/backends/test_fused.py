"""Chains against NumPy. Many ops share a program, which picks one by a scalar, because compiles are slow."""

import itertools
import os

import numpy as np
import pytest

from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, REALS
from tensorrelay_workers.protocol.fused import MAX_INPUTS, MAX_OPS, MAX_SCALARS
from tests.support.device import assert_same_bits, sample
from tests.support.fused_kernels import Fused, each_of, edges, stacked

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FULL = os.environ.get("TENSORRELAY_TEST_FULL") == "1"

UNARY = [
    *("negative", "positive", "abs", "sign", "square", "reciprocal", "sqrt", "floor", "ceil", "trunc"),
    *("round", "signbit", "isnan", "isinf", "isfinite", "logical_not", "bitwise_invert"),
]
BINARY = [
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "copysign", "minimum"),
    *("maximum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and"),
    *("logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift"),
    *("bitwise_right_shift",),
]


def has_loop(op, dtype):
    """Whether NumPy computes the op in this dtype, and exactly."""
    if op == "round" and dtype not in FLOATS:
        return False
    if op == "pow" and dtype in FLOATS:
        return False
    ufunc = getattr(np, "rint" if op == "round" else op)
    try:
        return ufunc.resolve_dtypes((*[DTYPES[dtype]] * ufunc.nin, None))[0] == DTYPES[dtype]
    except TypeError:
        return False


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def exact_ops(dtype):
    """A program with a row for each op, and what NumPy gives for each."""
    x, y = pairs(edges(dtype))
    program, expected, values = Fused(), {}, []
    a, b = program.input(x), program.input(y)
    for op in (op for op in UNARY + BINARY if has_loop(op, dtype)):
        if op == "pow":
            values.append(program.op(op, a, program.op("maximum", b, 0)))
            expected[op] = x ** np.maximum(y, 0)
        else:
            values.append(program.op(op, *(a, b)[: 1 + (op in BINARY)]))
            expected[op] = getattr(np, "rint" if op == "round" else op)(*(x, y)[: 1 + (op in BINARY)])
    values.append(program.op("where", program.op("less", a, b), b, a))
    expected["where"] = np.where(x < y, y, x)
    return stacked(program, values, dtype), expected


@pytest.mark.parametrize("dtype", REALS)
def test_every_exact_op_gives_numpys_bits(backend, dtype):
    program, expected = exact_ops(dtype)
    for (op, wanted), actual in zip(expected.items(), program.run(backend), strict=True):
        # Between zeros, and for a zero's sign, NumPy's own loops differ.
        loose = op in ("minimum", "maximum", "sign")
        settled = [np.where(loose & (each == 0), np.zeros_like(each), each) for each in (actual, wanted)]
        try:
            assert_same_bits(settled[0], settled[1].astype(DTYPES[dtype]))
        except AssertionError as error:
            raise AssertionError(f"{op}: {error}") from None


def test_signed_and_unsigned_64_bit_integers_compare_exactly(backend):
    x, y = edges("int64")[:, None], edges("uint64")
    program = Fused()
    a, b = program.input(x), program.input(y)
    ops = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    values = [program.op(op, *operands) for op in ops for operands in ((a, b), (b, a))]
    expected = [getattr(np, op)(*operands) for op in ops for operands in ((x, y), (y, x))]
    assert np.array_equal(each_of(backend, program, values, "bool"), expected)


def truncated(number, dtype):
    """What x86-64 makes of a float, before it is wrapped to the integer's width."""
    bits = 64 if dtype in ("int64", "uint64", "uint32") else 32
    if dtype == "uint64" and number >= 2**63:
        return int(number) if number < 2**64 else 0
    return int(number) if abs(number) < 2 ** (bits - 1) else -(2 ** (bits - 1))


@pytest.mark.parametrize("source", FLOATS if FULL else ["float16", "float32", "float64"])
def test_a_float_becomes_an_integer_as_on_x86_even_out_of_range(backend, source):
    x = np.concatenate(
        [edges(source), np.array([2.0**31, -(2.0**31), 2.0**32, 2.0**63, 1e19, -300.7], source)]
    )
    targets = [name for name in REALS if "int" in name]
    program = Fused()
    value = program.input(x)
    results = each_of(backend, program, [program.astype(value, name) for name in targets], "uint64")
    for name, actual in zip(targets, results, strict=True):
        wanted = np.array([truncated(float(each), name) % 2**64 for each in x], np.uint64).astype(name)
        assert_same_bits(actual.astype(name), wanted)


@pytest.mark.parametrize("dtype", FLOATS if FULL else ["bfloat16", "float16", "float32"])
def test_each_node_is_rounded_and_none_is_contracted(backend, dtype):
    x, y, z = (sample(dtype, 1003, seed) for seed in range(3))
    program = Fused()
    a, b, c = map(program.input, (x, y, z))
    program.op("divide", program.op("subtract", program.op("add", program.op("multiply", a, b), c), a), b)
    assert_same_bits(program.run(backend), (x * y + z - x) / y)


def mixed(x, y):
    program = Fused()
    program.op("add", program.op("multiply", program.input(x), 0.3), program.input(y))
    return program


def layouts():
    """Views of a float32 and of an int16, and an output for them."""
    x, y, out = sample("float32", (9, 600)), sample("int16", (9, 600)), np.zeros((9, 600), np.float32)
    for key in np.s_[:, ::-1, ::2, 1:, :1, :0]:
        for rows in np.s_[:, :1, ::-2]:
            yield x[rows, key], y[rows, key], out[rows, key]
    for width in (1, 2, 3, 4, 5, 8, 599):
        yield x[:, :width], y[0, :width], out[:, :width]
        yield x[:, :width], y[:, :1], out[:, :width]
    yield x[1:-1, 2:], y[2:, :-2], out[:-2, 1:-1]
    yield x[:, :9].T, y[:, :9], out[:, :9]
    yield x[0, 0, ...], y[0, 1, ...], out[0, 2, ...]
    yield x[0, 0, ...], y[0, 1, ...], out.T
    yield x.reshape(9, 20, 30)[:, ::2].T, y[0, :9], out.reshape(30, 20, 9)[:, 1::2]


def test_one_kernel_serves_every_size_and_layout(backend):
    kernels = set()
    for x, y, out in layouts():
        out[...] = 0
        assert_same_bits(mixed(x, y).run(backend, out), np.broadcast_to(x * 0.3 + y, out.shape))
        kernels.update(backend.prepare(mixed(x, y).signature(out)).kernels)
    assert len(kernels) == 1


@pytest.mark.parametrize("keys", [np.s_[:, :], np.s_[::3, ::3], np.s_[:-1, 1:], np.s_[::-1, :]], ids=str)
def test_an_input_may_be_the_output_or_overlap_it(backend, keys):
    x, out = (whole[key] for whole in [sample("float32", 2000)] for key in keys)
    y = sample("int16", len(x))
    expected = x * 0.3 + y
    assert_same_bits(mixed(x, y).run(backend, out), expected)


def test_a_chain_may_have_no_input_or_no_op(backend):
    scalars, lone, x = Fused(), Fused(), sample("int8", 7)
    scalars.op("multiply", scalars.astype(scalars.scalar(3), "int32"), 0.5)
    assert_same_bits(scalars.run(backend, np.zeros((3, 5), np.float32)), np.full((3, 5), 1.5, np.float32))
    lone.input(x)
    assert_same_bits(lone.run(backend, np.zeros((3, 7))), np.tile(x, (3, 1)).astype(float))


def longest():
    inputs = [
        sample("int64", (2,) * 7, seed).transpose(np.roll(range(7), seed)) for seed in range(MAX_INPUTS)
    ]
    program = Fused()
    terms = [*zip(map(program.input, inputs), inputs, strict=True)]
    terms += [(program.scalar(at), at) for at in range(MAX_SCALARS)]
    value, expected = terms[0]
    for term, number in itertools.islice(itertools.cycle(terms), MAX_OPS // 2):
        value, expected = (
            program.op("add", program.op("multiply", value, value), term),
            expected * expected + number,
        )
    return program, expected


def test_the_longest_chain_runs_at_a_high_rank(backend):
    program, expected = longest()
    assert_same_bits(program.run(backend), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"] if FULL else ["float32"])
def test_a_scalar_exponent_takes_numpys_shortcuts_whatever_the_others_are(backend, dtype):
    x = np.concatenate([edges(dtype), sample(dtype, 500)])
    shortcuts = {2: x * x, 1: x} | ({0.5: np.sqrt(x), -1: 1 / x} if dtype in FLOATS else {})
    for (exponent, expected), other in itertools.product(shortcuts.items(), (2, 1, 5)):
        program = Fused()
        value, number = program.input(x), float if dtype in FLOATS else int
        powers = [program.op("pow", value, number(each)) for each in (exponent, other)]
        actual, beside = each_of(backend, program, powers, dtype)
        assert_same_bits(actual, expected)
        np.testing.assert_allclose(beside, x**other, rtol=1e-6, atol=1e-44)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_cheap_exponent_keeps_to_the_error_and_the_special_values_of_pow(backend, dtype):
    info = np.finfo(dtype)
    spread = np.geomspace(info.smallest_subnormal, info.max / 2, 4000, dtype=dtype)
    x = np.concatenate([edges(dtype), spread, -spread[::7]])
    for exponent in 3, 4, 1.5, -0.5, -1.5:
        results = []
        for other in 2, 2.5:
            program = Fused()
            value = program.input(x)
            powers = [program.op("pow", value, float(each)) for each in (exponent, other)]
            results.append(each_of(backend, program, powers, dtype)[0])
        assert_same_bits(*results)
        with np.errstate(all="ignore"):
            expected = np.power(x.astype(np.longdouble), np.full(len(x), exponent)).astype(dtype)
        is_number = ~np.isnan(expected)
        assert np.array_equal(np.isnan(results[0]), ~is_number)
        assert np.array_equal(np.signbit(results[0][is_number]), np.signbit(expected[is_number]))
        np.testing.assert_allclose(results[0], expected, rtol=2 * info.eps, atol=info.smallest_subnormal)


def test_a_negative_integer_exponent_does_not_hang(backend):
    program = Fused()
    program.op("pow", program.input(np.array([1, -1, -1])), program.input(np.array([-1, -1, -(2**63)])))
    assert program.run(backend).tolist() == [1, -1, 1]


def test_threads_and_strides_change_no_bit_of_a_transcendental_function(backend):
    x = sample("float32", 300_007 if backend.name == "cpu" else 3007) * 20

    def run(view):
        program = Fused()
        program.op("sin", program.op("log1p", program.op("exp", program.input(view))))
        return program.run(backend)

    whole = run(x)
    for key in np.s_[1:, ::-3, 5:8]:
        assert_same_bits(run(x[key]), whole[key])
