"""Operators and elementwise functions against NumPy: dtypes and errors in full, real kernels by sample."""

import contextlib
import itertools
import operator
import random

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay_workers.protocol.dtypes import DTYPES
from tests.support.device import assert_same_bits
from tests.support.interpreter import interpreted
from tests.support.values import assert_close, awkward, examples, operand

UFUNCS = {name: ufunc for name in tr.__all__ if isinstance(ufunc := getattr(np, name, None), np.ufunc)}
UNARY = [name for name, ufunc in UFUNCS.items() if ufunc.nin == 1]
BINARY = [name for name, ufunc in UFUNCS.items() if ufunc.nin == 2 and ufunc.signature is None]
OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
SCALARS = [
    True,
    3,
    -2,
    300,
    1 << 63,
    1 << 70,
    2.5,
    1 - 2j,
    np.float32(2),
    np.int8(3),
    np.uint64(5),
    np.array(1.5),
]
SCALARS += [np.complex64(1j)]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def numpy_ex():
    with interpreted() as (ex, network):
        network.flakiness = 0
        yield ex


def agree(ours, theirs):
    """Both raise, or both give the same bits."""
    try:
        expected = np.asarray(theirs())
    except (TypeError, OverflowError, ValueError):
        with pytest.raises((tr.UsageError, tr.OpError)):
            np.asarray(ours())
    else:
        assert_same_bits(np.asarray(ours()), expected)


@pytest.mark.parametrize("name", ["add", "divide", "pow", "less", "bitwise_and", "logical_xor", "atan2"])
def test_every_pair_of_dtypes_promotes_as_in_numpy(numpy_ex, name):
    hosts = [awkward(dtype, 8) for dtype in DTYPES]
    # Copies, because with AVX-512 NumPy's pow and atan2 round a reversed view differently.
    left, right = (
        [(numpy_ex.create_dn_tensor(host[::step]), host[::step].copy()) for host in hosts] for step in (1, -1)
    )
    for (x, a), (y, b) in itertools.product(left, right):
        agree(lambda: getattr(tr, name)(x, y), lambda: UFUNCS[name](a, b))  # noqa: B023


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_function_takes_every_dtype_that_numpy_does(numpy_ex, dtype):
    host = awkward(dtype, 16)
    x = numpy_ex.create_dn_tensor(host)
    for name in UNARY + BINARY:
        count = UFUNCS[name].nin
        agree(lambda: getattr(tr, name)(*[x] * count), lambda: UFUNCS[name](*[host] * count))  # noqa: B023


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint64", "float16", "float32"])
def test_python_scalars_adapt_and_numpy_scalars_do_not(numpy_ex, dtype):
    host = awkward(dtype, 8)
    x = numpy_ex.create_dn_tensor(host)
    for op, scalar in itertools.product([operator.add, operator.truediv, operator.lt, operator.eq], SCALARS):
        if dtype != "bool" or type(scalar) is not int or scalar < 1 << 63:
            agree(lambda: op(x, scalar), lambda: op(host, scalar))  # noqa: B023
            agree(lambda: op(scalar, x), lambda: op(scalar, host))  # noqa: B023


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_has_its_reflected_and_in_place_forms(numpy_ex, name):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    for dtype, other in itertools.product(["int16", "float32"], [2, 2.5, np.arange(1, 4)]):
        host = np.arange(1, 7).reshape(2, 3).astype(dtype)
        x = numpy_ex.create_dn_tensor(host)
        agree(lambda: plain(x, other), lambda: plain(host, other))  # noqa: B023
        agree(lambda: plain(other, x), lambda: plain(other, host))  # noqa: B023
        agree(lambda: in_place(x[::-1], other), lambda: in_place(host[::-1], other))  # noqa: B023
        assert_same_bits(np.asarray(x), host)


@pytest.mark.parametrize("seed", examples(5, 300))
def test_kernels_give_numpys_values_and_fusing_changes_no_bit(ex, seed):
    chance = random.Random(seed)
    while True:
        first, second = chance.choice(UNARY), chance.choice(BINARY)
        (x, a), (y, b) = operand(ex, chance), operand(ex, chance)
        with contextlib.suppress(TypeError, ValueError):
            UFUNCS[second](inner := np.asarray(UFUNCS[first](a)), b)
            break
    kept = getattr(tr, first)(x)
    assert_close(np.asarray(kept), inner)
    unfused = np.asarray(getattr(tr, second)(kept, y))
    assert_close(unfused, np.asarray(UFUNCS[second](np.asarray(kept), b)))
    assert_same_bits(np.asarray(getattr(tr, second)(getattr(tr, first)(x), y)), unfused)


def test_where_clip_round_and_astype_follow_numpy(ex):
    host, small = awkward("float32", (4, 5)), awkward("uint8", 5)
    x, y = ex.create_dn_tensor(host), ex.create_dn_tensor(small)
    for xp in (tr, np):
        a, b = (x, y) if xp is tr else (host, small)
        values = xp.where(a > 0, xp.clip(a, -1, b), xp.round(a)) + xp.clip(b, -5, 300) + xp.where(b, 1, 2.5)
        result = np.asarray(xp.astype(values, "float16") + xp.round(b))
        if xp is tr:
            ours = result
    assert_same_bits(ours, result)


def test_a_product_and_a_sum_are_rounded_separately(ex):
    host = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    x = ex.create_dn_tensor(host)
    assert not np.asarray(x * x - host * host).any()


def test_assignment_broadcasts_casts_and_overlaps_as_in_numpy(ex):
    host = np.arange(20, dtype=np.int32).reshape(4, 5)
    x = ex.create_dn_tensor(host)
    for each in (x, host):
        each[1:] = each[:-1] * 1.5
        each[0] = 2.7
        each[:, 1] = [9, 8, 7, 6]
        each[2:] = np.arange(5)[None, None]
        each[:, ::-1] += each
    assert_same_bits(np.asarray(x), host)


MISTAKES = {
    r"shapes \(2, 3\) and \(2,\) do not broadcast": lambda ex, x: x + x[:, 0],
    r"Copy a tensor with \.to\(0\)": lambda ex, x: x * x.to(1),
    "300 does not fit int8": lambda ex, x: x + 300,
    "cannot be stored in place in int8": lambda ex, x: operator.iadd(x, 0.5),
    "does not fit in place": lambda ex, x: operator.iadd(x[0], x),
    "cannot be raised to -1": lambda ex, x: x**-1,
    "not defined on float32": lambda ex, x: ~x.astype("float32"),
    "must be a DenseTensor or a ShardedTensor, got ndarray": lambda ex, x: tr.exp(np.ones(2)),
    "got str": lambda ex, x: tr.add(x, "1"),
    "object is not supported": lambda ex, x: x + np.ones(3, object),
    "does not broadcast to": lambda ex, x: operator.setitem(x, 0, x),
    "broadcast view": lambda ex, x: operator.iadd(tr.broadcast_to(x, (4, 2, 3)), 1),
    "dst is a broadcast view": lambda ex, x: ex.memset(tr.broadcast_to(x, (4, 2, 3)), 1),
    "was ended by destroy_dn_tensor": lambda ex, x: ex.destroy_dn_tensor(x) and x + 1,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_at_its_operator(cpu_ex, message):
    with pytest.raises(tr.UsageError, match=message):
        MISTAKES[message](cpu_ex, cpu_ex.create_dn_tensor(np.ones((2, 3), np.int8)))


def test_a_negative_integer_exponent_in_a_tensor_fails_the_op(ex):
    x = ex.create_dn_tensor([2, -1])
    with pytest.raises(tr.OpError, match="negative integer powers"):
        np.asarray(x**x)
