import numpy as np
import pytest

from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, INTEGERS
from tests.support import device
from tests.support.device import READ, WRITE, sample


def best(x, k, largest):
    """Indices by NumPy, whose sorts put NaN last and keep equals in order."""
    exact = x.astype(np.float64) if x.dtype.name in FLOATS else x
    if not largest:
        return np.argsort(exact, kind="stable")[..., :k]
    return (x.shape[-1] - 1 - np.argsort(exact[..., ::-1], kind="stable"))[..., ::-1][..., :k]


def check(backend, x, k):
    for largest in (True, False):
        values, indices = device.topk(backend, x, k, largest=largest)
        np.testing.assert_array_equal(indices, best(x, k, largest))
        assert values.tobytes() == np.take_along_axis(x, indices, -1).tobytes()


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_every_dtype_comes_best_first_with_its_extremes_in_place(backend, dtype):
    x = sample(dtype, (2, 700))
    if dtype in FLOATS:
        extremes = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 0.0]).astype(DTYPES[dtype])
    else:
        extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0] * 2, dtype)
    x[0, 5 : 5 + 97 * len(extremes) : 97] = extremes
    for k in (10, 700):
        check(backend, x, k)


@pytest.mark.parametrize("k", [1, 2, 31, 32, 33, 64, 65, 300, 2999, 3000])
def test_any_k_up_to_n_works(backend, k):
    check(backend, sample("float32", 3000), k)


@pytest.mark.parametrize("k", [7, 100])
def test_ties_go_to_the_lowest_index_in_any_order_of_data(backend, k):
    ramp = np.arange(2500, dtype=np.float32)
    zeros = np.where(ramp % 2, 0.0, -0.0)
    rows = [ramp, -ramp, ramp // 300, ramp % 3, zeros, *(np.full(2500, x) for x in (np.nan, -np.inf))]
    check(backend, np.array(rows, np.float32), k)
    check(backend, np.array([[-(2**31)] * 600, [2**31 - 1] * 600], np.int32), k)


def test_the_last_element_of_any_length_is_seen(backend):
    for n in (1, 2, 31, 33, 34, 35, 255, 258, 9001):
        check(backend, np.arange(n, dtype=np.float32), min(n, 2))


def test_any_strides_are_read_and_written(backend):
    x = sample("float32", (3, 300, 4))
    for view in (x.swapaxes(1, 2), x[::-1, ::-1, 0], np.broadcast_to(x[:, :1, 0], (2, 3, 50))):
        check(backend, view, 5)
    rows = x.swapaxes(1, 2)
    values, indices = np.zeros((3, 5, 4), np.float32).swapaxes(1, 2), np.zeros((5, 4, 3), np.int64).T
    tensors = {"x": (rows, READ), "values": (values, WRITE), "indices": (indices, WRITE)}
    device.run(backend, "topk", tensors, largest=True)
    np.testing.assert_array_equal(indices, best(rows, 5, True))
    np.testing.assert_array_equal(values, np.take_along_axis(rows, indices, -1))


@pytest.mark.parametrize(("shape", "k"), [((0, 9), 3), ((4, 9), 0), ((4, 0), 0)])
def test_empty_results_work(backend, shape, k):
    check(backend, sample("float32", shape), k)
