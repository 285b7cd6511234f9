"""The shim fails a kernel for what a GPU would fail it for."""

import struct

import numpy as np
import pytest

from tensorrelay_workers.backends import elementwise
from tensorrelay_workers.backends.base import DeviceLostError
from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.matmul import generated
from tensorrelay_workers.kernels import render
from tests.support import device
from tests.support.cuda import shim
from tests.support.cuda.gpu import Spans
from tests.support.cuda.rig import opened

MISALIGNED, ILLEGAL_ADDRESS, DIVERGED = 716, 700, 715


def run(body, *, offset=0):
    """Runs two warps over `data`, 64 ints that end at a guard page, and gives the status."""
    text = f"""
struct alignas(16) Line {{ int at[4]; }};
struct Args {{ int *data; }};
extern "C" __global__ void probe(const Args a) {{ int *data = a.data; {body} }}"""
    memory = Spans()
    kernel = shim.Kernel(shim.load(shim.build(text, "probe")), "probe")
    return kernel.run(1, 64, struct.pack("Q", memory.map(256) + offset))


@pytest.mark.parametrize(
    "body", ["const Line l = *(const Line *)data; data[9] = l.at[1];", "*(Line *)data = {};"]
)
def test_a_misaligned_line_is_an_error_and_the_next_launch_is_unharmed(body):
    assert run(body, offset=4) == MISALIGNED
    assert run(body, offset=16) == 0


@pytest.mark.parametrize("planner", [elementwise, generated])
def test_a_plan_that_overstates_its_line_size_is_caught(doubled, monkeypatch, planner):
    monkeypatch.setattr(planner, "line_size", lambda *layout: 4)
    x, out = device.sample("float32", 65)[1:].reshape(8, 8), np.zeros((8, 8), "float32")
    ops = {
        elementwise: lambda: device.tensor_op(doubled, "add", x, x, out),
        generated: lambda: device.matmul(doubled, x.astype("float16"), x.T, out),
    }
    with pytest.raises(DeviceLostError, match="cudaErrorMisalignedAddress"):
        ops[planner]()


def test_a_write_past_an_allocation_is_an_error():
    assert run("data[threadIdx.x] = 1;") == 0
    assert run("data[threadIdx.x] = 1;", offset=4) == ILLEGAL_ADDRESS


@pytest.mark.parametrize("call", ["__syncthreads();", "*data = __shfl_xor_sync(0xffffffffu, 1, 1);"])
def test_a_barrier_or_shuffle_that_some_threads_miss_is_an_error(call):
    assert run(call) == 0
    assert run(f"if (threadIdx.x < 40) {call}") == DIVERGED


@pytest.mark.parametrize("barrier", [0, 1])
def test_removing_either_barrier_of_the_tiled_kernel_gives_wrong_numbers(monkeypatch, barrier):
    def without_it(package, name):
        pieces = intact(package, name).split("__syncthreads();")
        if name == "matmul_tiled.cu":
            pieces[barrier : barrier + 2] = ["".join(pieces[barrier : barrier + 2])]
        return "__syncthreads();".join(pieces)

    intact = render.packaged_text
    monkeypatch.setattr(render, "packaged_text", without_it)
    monkeypatch.setattr(kernels, "_text", kernels._text.__wrapped__)
    lhs, rhs, out = (
        device.sample("int16", (40, 40)),
        device.sample("int8", (40, 40)),
        np.zeros((40, 40), "int64"),
    )
    with opened("cuda-double") as backend:
        device.matmul(backend, lhs, rhs, out)
    assert not np.array_equal(out, lhs.astype("int64") @ rhs)
