"""Which code a back end chooses, and how it shares the work out."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.protocol.signature import READ, WRITE
from tests.sparse.matrices import numbers, tidy, untidy
from tests.support import device
from tests.support.cuda.cusparse import NOT_SUPPORTED, CuSparseError
from tests.support.cuda.rig import DEVICES, opened


def multiply(backend, a, b, c, beta=0.0):
    stored = {"indptr": a.indptr, "indices": a.indices, "values": a.data}
    tensors = {role: (array.copy(), READ) for role, array in stored.items()}
    tensors |= {"by_column": (b, READ), "by_row": (c, READ | WRITE if beta else WRITE)}
    expected = 2 * (a @ b) + (beta * c if beta else 0)
    device.run(
        backend, "spmm", tensors, (2.0, beta), canonical=a.has_canonical_format, first=0, low=0, skip=0
    )
    np.testing.assert_array_equal(c, expected)


def uses_own_kernel(backend, *operands):
    with mock.patch.object(backend._device, "enqueue", wraps=backend._device.enqueue) as launch:
        multiply(backend, *operands)
    return launch.called


@pytest.mark.parametrize("where", DEVICES)
def test_cusparse_gets_just_what_it_is_sure_to_take(where):
    def nans(*shape, dtype="float64"):
        return np.full(shape, np.nan, dtype)

    a, b = tidy(), numbers((15, 3))
    with opened(where) as backend:
        assert not uses_own_kernel(backend, a, numbers((15, 1)), nans(12, 1))
        assert not uses_own_kernel(backend, a, b, nans(12, 3))
        assert not uses_own_kernel(backend, a, numbers((3, 15)).T, numbers((3, 12)).T, 3.0)
        assert not uses_own_kernel(backend, tidy(dtype="float32"), b.astype("f4"), nans(12, 3, dtype="f4"))
        assert uses_own_kernel(backend, untidy("csr"), b, nans(12, 3))
        assert uses_own_kernel(backend, a, b, nans(3, 12).T)
        assert uses_own_kernel(backend, a, b[:, :1], nans(12, 1))
        assert uses_own_kernel(backend, a, numbers((15, 1)), nans(13, 1)[1:])
        assert uses_own_kernel(backend, sp.csr_array((12, 15)), b, nans(12, 3))


def test_a_product_runs_if_cusparse_refuses_it_or_is_not_installed():
    operands = (tidy(), numbers((15, 3)), numbers((12, 3)), 3.0)
    with opened("cuda-double") as backend:
        cuda = backend._device.cupy.cuda
        for answers in [CuSparseError(NOT_SUPPORTED)], [64, CuSparseError(NOT_SUPPORTED)]:
            with mock.patch.object(cuda.cusparse, "spMM_bufferSize", side_effect=answers):
                assert uses_own_kernel(backend, *operands)
        assert [kind for kind, _ in cuda.cusparse._live] == ["handle"]
    with opened("cuda-double") as backend:
        cuda = backend._device.cupy.cuda
        del cuda.cusparse
        cuda.__getattr__ = mock.Mock(side_effect=ImportError("no libcusparse"))
        assert uses_own_kernel(backend, *operands)


def test_threads_share_out_every_row_once_however_uneven_the_rows_are():
    lengths = np.zeros(5000, "int32")
    lengths[[7, 4000]], lengths[100:3000] = (500_000, 100_000), 70
    indptr = np.concatenate([[0], lengths.cumsum()]).astype("int32")
    indices = np.random.default_rng(0).integers(0, 50_000, indptr[-1], "int32")
    a = sp.csr_array((numbers(indptr[-1]), indices, indptr), shape=(5000, 50_000))
    backend = open_backend("cpu", threads=3, memory_limit=None)
    multiply(backend, a, numbers((50_000, 1)), numbers((5000, 1)), 1.0)
