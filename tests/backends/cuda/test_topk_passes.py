"""topk at the sizes where its buffer fills, its rows are split and its runs are merged."""

import numpy as np
import pytest

from tensorrelay_workers.backends.cuda import device
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, REALS
from tensorrelay_workers.protocol.signature import READ, WRITE
from tests.support.cuda.rig import kernel_names
from tests.support.device import run


def check(backend, x, k, *, largest=True):
    """Gives the names of the plan's kernels."""
    exact = x.astype(np.float64) if x.dtype.name in FLOATS else x
    ranks = np.unique(exact, return_inverse=True)[1].reshape(x.shape)
    expected = np.argsort(-ranks if largest else ranks, axis=-1, kind="stable")[..., :k]
    # Outputs in reversed axis order are what topk along another axis has.
    values, indices = (np.zeros(expected.shape[::-1], dtype).T for dtype in (x.dtype, "int64"))
    tensors = {"x": (x, READ), "values": (values, WRITE), "indices": (indices, WRITE)}
    with kernel_names(backend) as names:
        run(backend, "topk", tensors, largest=largest)
    np.testing.assert_array_equal(indices, expected)
    assert values.tobytes() == np.take_along_axis(x, expected, -1).tobytes()
    return names


def any_bits(dtype, *shape):
    """Every value can occur, NaNs of both signs among them."""
    kind = DTYPES[dtype]
    bits = np.random.default_rng(shape).integers(0, 2 if dtype == "bool" else 256, (*shape, kind.itemsize))
    return bits.astype("uint8").view(kind).reshape(shape).copy()


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", REALS)
def test_every_dtype_is_ordered_by_value_with_nan_on_top(cuda, dtype, largest):
    x = any_bits(dtype, 2, 700)
    with np.errstate(invalid="ignore"):
        if dtype in FLOATS:
            x[:, 100:108] = np.array([0.0, -0.0, np.inf, -np.inf, -np.nan, np.nan, -0.0, 0.0]).astype(x.dtype)
        check(cuda, x, 700, largest=largest)


@pytest.mark.parametrize("k", [1, 10, 1000, 1024])
@pytest.mark.parametrize("order", ["shuffled", "ascending", "descending", "equal"])
def test_the_buffer_survives_any_order_of_arrival(cuda, order, k):
    x = {
        "shuffled": np.random.default_rng(0).integers(0, 500, 7001),
        "ascending": np.arange(7001),
        "descending": -np.arange(7001),
        "equal": np.zeros(7001),
    }[order]
    check(cuda, x.astype("float32"), k)


@pytest.mark.parametrize(("dtype", "k"), [("float32", 10), ("int8", 300), ("float64", 1024)])
def test_a_long_row_is_split_among_blocks_and_ties_still_go_to_the_lowest_index(cuda, dtype, k):
    x = np.random.default_rng(1).integers(0, 100, (2, 70_001)).astype(dtype)
    check(cuda, x, k)
    check(cuda, x[1, ::-1], k, largest=False)


def test_few_rows_take_a_second_pass_and_many_rows_do_not(doubled, gpu):
    check(doubled, any_bits("int32", 1, 20_000), 5)
    assert list(gpu.launched).count("topk_select") == 2
    gpu.launched.clear()
    check(doubled, any_bits("int32", 16, 20_000), 5)
    assert list(gpu.launched).count("topk_select") == 1


@pytest.mark.parametrize(("n", "k"), [(1025, 1025), (2048, 1500), (5000, 5000), (9300, 1025), (9300, 4097)])
def test_any_k_is_reached_by_merging(cuda, n, k):
    x = np.random.default_rng(2).integers(0, 300, (2, n)).astype("float16")
    assert check(cuda, x, k) == ["topk_select", "topk_merge"]


@pytest.mark.parametrize("k", [3, 1100])
def test_rows_may_have_any_strides_and_outnumber_the_grid(cuda, monkeypatch, k):
    monkeypatch.setattr(device, "MAX_BLOCKS", 2)
    x = any_bits("int32", 3, 1201, 4)
    check(cuda, x.transpose(2, 0, 1)[::-2, :, 1:], k)
    check(cuda, x.reshape(4, -1)[:, 1:1200], k)
