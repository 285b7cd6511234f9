import numpy as np
import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.protocol.fused import INPUT, SCALAR, Node
from tests.support.cuda.rig import opened
from tests.support.device import assert_same_bits, sample
from tests.support.reductions import cases, softmax

# The error allowed, as a share of the value and outright: small floats soon run out of exponent.
TOLERANCES = {"float16": (1e-3, 6e-8), "float32": (2e-6, 1e-38), "float64": (1e-13, 0)}


def assert_softmax(actual, x, axes):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype(np.float64) - x.max(axis=axes, keepdims=True))
        expected = powers / powers.sum(axis=axes, keepdims=True)
    where = f"{x.shape} {x.strides} over {axes}"
    np.testing.assert_allclose(actual.astype(float), expected, *TOLERANCES[x.dtype.name], err_msg=where)


def check(backend, x, axes):
    assert_softmax(softmax(backend, [x], axes), x, axes)


@pytest.mark.parametrize(
    ("dtype", "strides"),
    [("float32", "unit"), ("float32", "strided"), ("float64", "unit"), ("float16", "unit")],
)
def test_softmax_agrees_with_its_formula_on_every_shape_and_axis(backend, dtype, strides):
    for x, axes in cases(lambda shape: sample(dtype, shape))[strides]:
        check(backend, x, axes)


def test_an_empty_softmax_writes_nothing(backend):
    assert softmax(backend, [np.zeros((3, 0), np.float32)], (1,)).shape == (3, 0)


@pytest.mark.parametrize("n", [5, 300, 40_000])
def test_large_values_nan_and_infinities_give_what_the_formula_does(backend, n):
    x = sample("float32", (8, n))
    x[0] += 1e4
    x[1, :-2] = -np.inf
    x[2], x[3] = -np.inf, np.finfo(np.float32).min
    x[4, -1], x[5, 2] = np.inf, np.nan
    x[6, :2] = -3e38, 3e38
    check(backend, x, (1,))
    check(backend, x.T.copy(), (0,))


def test_a_chain_is_fused_into_a_softmax(backend):
    nodes = (
        Node(INPUT, "float32"),
        Node(SCALAR, "float64"),
        Node("multiply", "float32", (0, 1), ("float32", "float32")),
        Node(INPUT, "float32"),
        Node("add", "float32", (2, 3), ("float32", "float32")),
    )
    for shape in ((40, 9), (3, 50_000)):
        x, bias = sample("float32", shape), sample("float32", shape[1], 1)
        for axes in ((0,), (1,)):
            actual = softmax(backend, [x, bias], axes, nodes=nodes, scalars=(0.125,))
            assert_softmax(actual, x * np.float32(0.125) + bias, axes)


def test_the_number_of_threads_changes_no_bit():
    x = sample("float32", (1100, 3000))
    one, three = (open_backend("cpu", threads=threads, memory_limit=None) for threads in (1, 3))
    for axes in ((0,), (1,), None):
        assert_same_bits(softmax(one, [x], axes), softmax(three, [x], axes))


@pytest.mark.gpu
def test_a_gpu_takes_the_softmax_of_tensors_that_fill_it():
    x = sample("float32", 1 << 24)
    with opened("cuda") as cuda:
        for columns in (16, 4096, 1 << 22):
            for axis in (0, 1):
                check(cuda, x.reshape(-1, columns), (axis,))
