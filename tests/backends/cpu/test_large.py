"""Work that spans several cache blocks and threads, on values whose sums are exact."""

import mmap

import numpy as np
import pytest
import threadpoolctl

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.kernels.args import TensorInputsCompilationArg
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature
from tests.support import device
from tests.support.device import sample


@pytest.fixture
def cpu():
    with threadpoolctl.threadpool_limits(None):
        yield open_backend("cpu", threads=3, memory_limit=None)


def small_numbers(dtype, shape, seed):
    return (sample("int8", shape, seed) // 16).astype(DTYPES[dtype])


def test_blas_gets_the_workers_threads_whatever_it_had():
    with threadpoolctl.threadpool_limits(1):
        open_backend("cpu", threads=2, memory_limit=None)
        pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        assert all(pool["num_threads"] == 2 for pool in pools if "numpy" in pool["filepath"])


def test_threads_do_each_element_once(cpu):
    x, y, out = (sample("int8", (1801, 1803), seed) for seed in range(3))
    for cut, turn in [(np.s_[:], False), (np.s_[:, 1:], False), (np.s_[:, 2:], True)]:
        first = x[cut].T if turn else x[cut]
        expected = first + y[cut] + out[cut]
        device.tensor_op(cpu, "add", first, y[cut], out[cut], beta=1)
        np.testing.assert_array_equal(out[cut], expected)


@pytest.mark.parametrize("rhs_order", "NT")
@pytest.mark.parametrize(
    "dtypes",
    [("float32", "float32"), ("float32", "int8"), ("int8", "int8"), ("float64", "float16")],
    ids="-".join,
)
def test_products_are_right_across_blocks_and_threads(cpu, dtypes, rhs_order):
    for m, n, k in [(3, 4201, 520), (2, 37, 8301), (25, 700, 384), (531, 517, 801), (1100, 1000, 40)]:
        lhs, rhs = small_numbers(dtypes[0], (m, k), 1), small_numbers(dtypes[1], (n, k), 2).T
        rhs = rhs.copy() if rhs_order == "N" else rhs
        out = small_numbers("float64" if "float64" in dtypes else "float32", (m, n), 3)
        rows, columns = small_numbers("float32", m, 4), small_numbers("float32", n, 5)
        expected = 2 * rows[:, None] * columns * (lhs.astype(np.float64) @ rhs.astype(np.float64)) - out
        device.matmul(cpu, lhs, rhs, out, lhs_scale=rows, rhs_scale=columns, alpha=2, beta=-1)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("m", [1, 40])
def test_a_quantised_operand_is_never_expanded(cpu, m):
    lhs, rhs, out = sample("float32", (m, 256)), sample("int8", (2000, 256)), np.zeros((m, 2000), np.float32)
    cpu.memory_limit = lhs.nbytes + rhs.nbytes + out.nbytes
    device.matmul(cpu, lhs, rhs.T, out)


def test_matmul_kernels_are_keyed_by_their_inputs_args(cpu):
    tensors = {
        "lhs": (sample("float32", (1, 8)), READ),
        "rhs": (sample("int8", (30, 8)).T, READ),
        "out": (sample("float32", (1, 30)), WRITE),
        "rhs_scale": (sample("float32", 30), READ),
    }
    (kernel,) = cpu.prepare(device.describe("matmul", tensors, accumulator="float32")).kernels
    args = TensorInputsCompilationArg.unpack(kernel.args)
    assert (args.dtype, args.lhs_scale is None, args.rhs_scale is None) == ("int8", True, False)


@pytest.mark.parametrize("k", [10, 70_000])
def test_topk_is_right_across_threads_and_beyond_the_workspace(cpu, k):
    x = sample("int16", (5, 700_001))
    expected = np.argsort(x, kind="stable")[:, :k]
    np.testing.assert_array_equal(device.topk(cpu, x, k, largest=False)[1], expected)


def test_strides_and_offsets_pass_32_bits(cpu):
    far = (1 << 32) + 64
    # Only the touched pages take memory.
    pages = np.frombuffer(
        mmap.mmap(-1, 2 * far, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)), "i1"
    )
    pages[[0, far]] = 3, 4
    layouts = (Layout("int8", (2,), (step,), at, 2 * far) for step, at in [(far, 0), (-far, far + 1)])
    operands = tuple(map(Operand, ("src", "dst"), (READ, WRITE), (0, 0), layouts))
    device.bind(cpu, Signature("copy", operands, {}))([Block(pages.ctypes.data, 2 * far, pages)] * 2, ())
    assert pages[[1, far + 1]].tolist() == [4, 3]
