"""Only `np.asarray`, `float`, `int` and `bool` download."""

import warnings

import numpy as np
import pytest
import scipy.special

import tensorrelay as tr
from tensorrelay._ops import transfer

HOST = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def x(cpu_ex):
    return cpu_ex.create_dn_tensor(HOST)


def test_the_four_conversions_read_the_value(x):
    assert np.asarray(x, np.int8).tolist() == HOST.tolist()
    assert (float(x[1, 2]), int(x[:1, :1]), bool(x[0, 0]), len(x), x.ndim, x.size) == (6.0, 1, True, 2, 2, 6)
    with pytest.raises(ValueError, match=r"needs a tensor of one element, got shape \(2, 3\)"):
        bool(x)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x, copy=False)


async def test_on_an_event_loop_a_conversion_warns_once_at_the_users_line(cpu_ex, x):
    cpu_ex._stream.warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (float(x[0, 1]), bool(x[0, 1]), np.asarray(x).shape) == (2.0, True, (2, 3))
    (warning,) = caught
    assert "`await ex.read(t)` does not block" in str(warning.message)
    assert warning.filename == __file__


STAYING = {
    "inside a list": lambda x: x + [x[0], x[1]],  # noqa: RUF005
    "scalar": lambda x: np.float32(2) * x,
    "host array": lambda x: HOST - x,
    "comparison": lambda x: np.float32(2) < x,
    "ufunc": np.sqrt,
    "function": lambda x: np.sum(x, axis=0),
    "renamed function": lambda x: np.concatenate([x, x]),
    "matmul": lambda x: HOST.T @ x,
    "out": lambda x: np.multiply(x, 2, out=x.copy()),
}


@pytest.mark.parametrize("name", STAYING)
def test_numpy_leaves_the_result_on_the_worker(x, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(transfer, "read")
        result = STAYING[name](x)
    assert isinstance(result, tr.DenseTensor)
    assert __file__ in repr(result.token)
    np.testing.assert_array_equal(np.asarray(result), STAYING[name](HOST), strict=True)


REFUSED = {
    "ufunc": scipy.special.gamma,
    "function": np.is_busday,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_stay_on_the_worker_raises(x, name, monkeypatch):
    monkeypatch.delattr(transfer, "read")
    with pytest.raises(tr.UsageError):
        REFUSED[name](x)


def test_numpy_describes_a_tensor_without_reading_it(x, monkeypatch):
    monkeypatch.delattr(transfer, "read")
    assert (np.shape(x), np.ndim(x), np.result_type(x, np.int32)) == ((2, 3), 2, np.float64)


def test_handles_are_still_keys_and_records_of_them_still_compare(cpu_ex, x):
    y = x.copy()
    assert {x: 1, y: 2}[y] == 2
    assert (
        tr.TensorOpArgs("add", x, x, y) == tr.TensorOpArgs("add", x, x, y) != tr.TensorOpArgs("add", y, x, y)
    )


def test_repr_shows_the_state_and_never_waits(cpu_ex, x, gate):
    ref, resolve = gate()
    cpu_ex.memset(x, 1, after=[ref])
    y = x + 1
    assert repr(y) == "<DenseTensor float32 (2, 3) on worker 0: pending>"
    token = y.token
    assert repr(y).endswith(": queued>")
    resolve(None)
    token.result(60)
    assert repr(y).endswith(": ready>")
    with pytest.raises(tr.OpError):
        cpu_ex.call(lambda _: 1 / 0, y, writes=[y]).result(60)
    assert repr(y).endswith(": OpError>")
    cpu_ex.destroy_dn_tensor(y)
    assert repr(y).endswith(": destroyed>")
