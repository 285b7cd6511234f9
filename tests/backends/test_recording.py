"""CommandBuffers, on each back end."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp

from tensorrelay_workers.backends.base import Recorder
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.signature import READ, WRITE
from tests.support import device, reductions
from tests.support.command_buffers import opened_studio
from tests.support.device import sample
from tests.support.fused_kernels import Fused

SCALE = {
    "cpu": "void scale(float *x, float by, int64_t n) { for (int64_t i = 0; i < n; i++) x[i] *= by; }",
    "cuda": "__global__ void scale(float *x, float by, int64_t n) { x[threadIdx.x % n] *= by; }",
}
LESS = {
    "cpu": """void less(const float *x, const float *y, float *z, int64_t n) {
        while (n--) z[n] = x[n] - y[n];
    }""",
    "cuda": """__global__ void less(const float *x, const float *y, float *z, int64_t n) {
        if (threadIdx.x < n) z[threadIdx.x] = x[threadIdx.x] - y[threadIdx.x];
    }""",
}


@pytest.fixture
def studio(backend):
    with opened_studio(backend) as studio:
        yield studio


def floats(*shape, seed=0):
    return sample("float32", shape, seed)


def count(backend, x):
    device.tensor_op(backend, "add", x, np.ones_like(x), x)


def shift(backend, x):
    """It takes scratch for all but one of the elements."""
    device.run(backend, "copy", {"src": (x[:-1], READ), "dst": (x[1:], WRITE)})


def gather(backend, x, index, out):
    tensors = {"x": (x, READ), "out": (out, WRITE), "index": (index, READ)}
    device.run(backend, "library", tensors, function="take_along", axis=0, labels=[0])


def powers(backend):
    x = np.abs(floats(40))
    for exponent in 2.0, 0.5, 0.3:
        program = Fused()
        program.op("pow", program.input(x), exponent)
        program.run(backend, x)


def sparse(backend, kind, index):
    a = sp.random(8, 8, 0.4, "csr", np.float32, random_state=0)
    written = "values" if kind == "sddmm" else "by_row"
    arrays = {"indptr": a.indptr.astype(index), "indices": a.indices.astype(index), "values": a.data.copy()}
    arrays |= {"by_column": floats(8, 4), "by_row": floats(8, 4, seed=1)}
    tensors = {role: (array, READ | WRITE * (role == written)) for role, array in arrays.items()}
    device.run(backend, kind, tensors, (2.0, 0.5), canonical=True, first=0, low=0, skip=0)


def users_kernel(backend):
    scalars = ((1, 1, 1, 8, 1, 1, 0), None, 1.5, 8)
    tensors = {"tensor": (floats(12)[4:], READ | WRITE)}
    device.run(backend, "launch", tensors, scalars, source=SCALE[backend.name], entry="scale")


def replacement(backend):
    x = floats(9)
    tensors = {"input_1": (x[::-1], READ), "input_2": (floats(9, seed=1), READ), "output": (x, READ | WRITE)}
    device.run(
        backend, "tensor_op", tensors, (2.0, 3.0, 0.5), op="add", source=LESS[backend.name], entry="less"
    )


def expression(backend):
    x = floats(9)
    tensors = {"input": (x, READ), "output": (x, WRITE)}
    device.run(backend, "expression", tensors, (3.0,), source="lambda x, a: x * a", numbers=[False, True])


def staged_product(backend, dtype):
    x = sample(dtype, (8, 8))
    device.matmul(backend, x, sample(dtype, (8, 8), 1), x, beta=1)


NATIVE = {
    "tensor_op": lambda backend: count(backend, floats(256)),
    "fill": lambda backend: device.run(backend, "fill", {"dst": (floats(9), WRITE)}, (7,)),
    "staged copy": lambda backend: shift(backend, floats(99)),
    "powers": powers,
    "expression": expression,
    "reduce in stages": lambda backend: reductions.reduce(backend, "sum", [floats(300_007)], None, "float32"),
    "softmax": lambda backend: reductions.softmax(backend, [floats(2, 4099)], (1,)),
    "compiled matmul": lambda backend: staged_product(backend, "int32"),
    "topk in passes": lambda backend: device.topk(backend, floats(20_000), 5),
    "spmm": lambda backend: sparse(backend, "spmm", "int64"),
    "sddmm": lambda backend: sparse(backend, "sddmm", "int32"),
    "launch": users_kernel,
    "replacement": replacement,
}
LIBRARIES = {
    "blas": lambda backend: staged_product(backend, "float32"),
    "cusparse": lambda backend: sparse(backend, "spmm", "int32"),
    "library": lambda backend: gather(backend, floats(9), np.arange(8, -1, -1), floats(9, seed=1)),
}


@pytest.mark.parametrize("name", [*NATIVE, *LIBRARIES])
def test_recording_runs_nothing_and_a_command_buffer_gives_the_bits_of_the_launches(studio, name):
    ops = studio.ops((NATIVE | LIBRARIES)[name])
    native = name in NATIVE or name == "cusparse" or (name == "blas" and studio.backend.name == "cuda")
    assert {op.plan.recordable for op in ops} == {native}
    before = studio.contents()
    command_buffer = studio.record(ops)
    command_buffer(0)
    assert studio.contents() == before
    expected = studio.one_by_one(ops, 2)
    command_buffer(2)
    assert studio.contents() == expected != before


@pytest.mark.parametrize("plain", [False, True])
def test_runs_and_library_calls_keep_their_order_from_any_thread(studio, plain):
    if plain:
        studio.recorder = Recorder(studio.backend)
    x, y, square = floats(64), floats(64, seed=1), floats(8, 8) / 4

    def work(backend):
        count(backend, x)
        shift(backend, x)
        device.matmul(backend, x.reshape(8, 8), square, y.reshape(8, 8))
        gather(backend, y, np.arange(63, -1, -1), x)
        shift(backend, x)

    ops = studio.ops(work)
    expected, command_buffer = studio.one_by_one(ops, 5), studio.record(ops)
    for times in 1, 4:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(command_buffer, times).result()
    assert studio.contents() == expected


def test_a_command_buffer_runs_exactly_as_often_as_it_is_told_and_stays_out_of_the_plans(studio):
    x, launches = np.zeros(4, np.float32), []
    (op,) = studio.ops(count, x)

    def bind(programs):
        launch = op.plan.bind(programs)
        return lambda *args: launches.append(launch(*args))

    command_buffer = studio.record([op._replace(plan=op.plan._replace(bind=bind))] * 3)
    launches.clear()
    for times in 1, 7, 300:
        command_buffer(times)
    assert (studio.read(x).tolist(), launches) == ([924] * 4, [])


def test_a_command_buffer_with_nothing_to_run_ends_at_once(studio):
    before = studio.contents()
    for ops in [], studio.ops(count, floats(0)):
        studio.record(ops)(1 << 62)
    assert not any(before + studio.contents())


def test_all_command_buffers_share_scratch_as_large_as_the_most_that_an_op_takes(studio):
    backend = studio.backend
    small, large, middling = (studio.ops(shift, floats(size + 1)) for size in (100, 3000, 500))
    expected, used = studio.one_by_one([*small, *small, *small, *large, *middling], 2), backend.used
    command_buffers = [studio.record(small * 2)]
    assert backend.used == used + 400
    command_buffers += [studio.record(small + large), studio.record(middling)]
    assert backend.used == used + 12_000
    # Whatever now has the first scratch's memory must be left alone.
    with backend.scratch(400) as successor:
        backend.clear(successor)
        for command_buffer in command_buffers * 2:
            command_buffer(1)
        layout = device.layout_of(floats(100))
        values = backend.download(successor, layout)
        assert studio.contents() == expected
        assert not values.any()
    studio.recorder.release()
    assert backend.used == used
    with pytest.raises(RuntimeError, match="released"):
        command_buffers[0](1)


def test_recording_without_room_for_scratch_runs_nothing_and_leaves_earlier_command_buffers_sound(studio):
    backend = studio.backend
    small, large = (studio.ops(shift, floats(size + 1)) for size in (100, 3000))
    ops = [*studio.ops(count, floats(4)), *large]
    expected, command_buffer = studio.one_by_one(small, 1), studio.record(small)
    with (
        mock.patch.object(backend, "memory_limit", backend.used + 1000),
        pytest.raises(OutOfMemoryError, match="12,000 bytes"),
    ):
        studio.record(ops)
    command_buffer(1)
    assert studio.contents() == expected


def test_an_error_names_the_site_of_its_op_and_stops_the_command_buffer(studio):
    x = np.zeros(4, np.float32)
    (first,), (bad,) = studio.ops(count, x), studio.ops(gather, x, np.full(4, 9), floats(4))
    with pytest.raises(IndexError) as raised:
        studio.record([first, bad, first])(3)
    assert raised.value.__notes__ == [f"captured as {bad.site}"]
    assert studio.read(x).tolist() == [1] * 4
    with pytest.raises(ValueError, match="unpack") as raised:
        studio.record([first._replace(scalars=())])
    assert raised.value.__notes__ == [f"captured as {first.site}"]
    first.step()[0]()
    assert studio.read(x).tolist() == [2] * 4


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_large_kernel_keeps_its_threads(studio):
    x, pool = np.zeros(1 << 22, np.float32), studio.backend._team._pool
    ops = studio.ops(count, x[:4]) + studio.ops(count, x) + studio.ops(count, x[:4])
    with mock.patch.object(pool, "submit", wraps=pool.submit) as submit:
        command_buffer = studio.record(ops)
        assert not submit.called
        command_buffer(2)
    assert submit.call_count == 2
    assert np.array_equal(studio.read(x), np.where(np.arange(x.size) < 4, 6, 2))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_long_command_buffer_lets_other_threads_run(studio):
    x, iterations = np.zeros(4, np.float32), 1 << 23
    (op,) = studio.ops(count, x)
    live = studio.backend.array(op.blocks[0], device.layout_of(x), writable=False)
    thread, seen = threading.Thread(target=studio.record([op]), args=(iterations,)), set()
    thread.start()
    while thread.is_alive() and not seen - {0, iterations}:
        seen.add(float(live[0]))
    thread.join()
    assert seen - {0, iterations}
    assert live[0] == iterations
