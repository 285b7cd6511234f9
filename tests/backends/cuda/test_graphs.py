"""Stream capture: what the double refuses, and that the recorder keeps clear of it."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tensorrelay_workers.backends.cuda.recorder import UNROLLED_KERNELS
from tensorrelay_workers.protocol.signature import READ, WRITE
from tests.support import device
from tests.support.command_buffers import opened_studio
from tests.support.cuda.double import make_cupy

SHARED = """__global__ void mirror(float *x, int n) {
    extern __shared__ float kept[];
    kept[n - 1] = *x + 1;
    *x = kept[n - 1];
}"""


def count(backend, x):
    device.tensor_op(backend, "add", x, np.ones_like(x), x)


def mirror(studio, x, n, threads=1):
    scalars = ((1, 1, 1, threads, 1, 1, 4 * n), None, n)
    return studio.op("launch", {"tensor": (x, READ | WRITE)}, scalars, source=SHARED, entry="mirror")


def elsewhere(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_the_double_runs_captured_work_only_when_its_graph_is_launched(gpu):
    cupy = make_cupy(gpu)
    with cupy.cuda.Stream() as stream:
        x = cupy.arange(2)
        stream.begin_capture()
        x += 1
        graph = stream.end_capture()
        assert x.tolist() == [0, 1]
        graph.launch()
        graph.launch(stream)
        assert x.tolist() == [2, 3]


INVALIDATING = {
    "waiting": (lambda cuda, stream: stream.synchronize(), "Relaxed"),
    "a query": (lambda cuda, stream: cuda.runtime._check(cuda.runtime.streamQuery(stream.ptr)), "Relaxed"),
    "waiting for the device": (lambda cuda, stream: elsewhere(cuda.runtime.deviceSynchronize), "Relaxed"),
    "the default stream": (lambda cuda, stream: cuda.Event().record(cuda.Stream.null), "Relaxed"),
    "allocating": (lambda cuda, stream: cuda.Memory(8), "ThreadLocal"),
    "allocating elsewhere": (lambda cuda, stream: elsewhere(lambda: cuda.Memory(8)), "Global"),
}


@pytest.mark.parametrize("name", INVALIDATING)
def test_the_double_invalidates_a_capture_as_cuda_does(gpu, name):
    cuda, (call, mode) = make_cupy(gpu).cuda, INVALIDATING[name]
    stream = cuda.Stream()
    stream.begin_capture(getattr(cuda.runtime, f"streamCaptureMode{mode}"))
    with pytest.raises(cuda.runtime.CUDARuntimeError, match="StreamCapture"):
        call(cuda, stream)
    with pytest.raises(cuda.runtime.CUDARuntimeError, match="Invalidated"):
        stream.end_capture()
    assert not stream.is_capturing()


def test_the_doubles_binding_refuses_cusparse_in_a_capture_as_cupys_does(gpu):
    cuda = make_cupy(gpu).cuda
    with cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(NotImplementedError, match="cuSPARSE"):
            cuda.cusparse.spMV_bufferSize(*[0] * 8, cuda.cusparse.CUSPARSE_CSRMV_ALG2)


def test_kernels_and_products_of_either_library_are_one_graph(doubled, gpu):
    x, y = np.ones((8, 8), np.float32), np.ones((8, 8), np.float32)
    narrow, sums = np.ones((32, 32), np.int8), np.zeros((32, 32), np.int32)
    with opened_studio(doubled) as studio:
        add, product = studio.ops(count, x), studio.ops(device.matmul, x, x, y)
        command_buffer = studio.record(
            add * 3 + product + studio.ops(device.matmul, narrow, narrow.T, sums) + add
        )
        gpu.launched.clear()
        command_buffer(2)
        assert (studio.read(y) == 8 * 8 * 8).all()
        assert (studio.read(sums) == 32).all()
    names = ["tensor_op_add"] * 3 + ["cublas", "cublasLt", "matmul_finish", "tensor_op_add"]
    assert (list(gpu.launched), gpu.graph_launches) == (names * 2, 1)


def test_a_short_run_is_unrolled_and_nothing_waits_for_the_device(doubled, gpu):
    x = np.zeros(4, np.float32)
    with opened_studio(doubled) as studio:
        ops, waits = studio.ops(count, x) * 2, gpu.device_synchronisations
        studio.record(ops)(UNROLLED_KERNELS + 5)
        assert (gpu.graph_launches, gpu.device_synchronisations) == (4, waits)
        # The work is still queued, and outlives its graphs.
        studio.recorder.release()
        assert studio.read(x).tolist() == [2 * (UNROLLED_KERNELS + 5)] * 4


def test_what_other_threads_do_meanwhile_does_not_disturb_a_capture(cuda):
    x, enqueue = np.zeros(4, np.float32), cuda._device.enqueue
    with opened_studio(cuda) as studio:
        (op,), fence = studio.ops(count, x), cuda.fence()

        def meddle():
            fence()
            cuda.check()
            cuda.fence()()
            cuda.free(cuda.allocate(3 << 20))
            cuda.give_back()()
            device.programs(cuda, op.plan.kernels)

        with mock.patch.object(cuda._device, "enqueue", lambda *args: (elsewhere(meddle), enqueue(*args))):
            command_buffer = studio.record([op, op])
        command_buffer(1)
        assert studio.read(x).tolist() == [2] * 4


def test_a_launch_that_cuda_refuses_ends_the_capture_and_names_its_site(cuda):
    x = np.zeros(1, np.float32)
    with opened_studio(cuda) as studio:
        good, bad = mirror(studio, x, 1), mirror(studio, x, 1, threads=2048)
        with pytest.raises(cuda._device.errors) as raised:
            studio.record([good, bad])
        assert raised.value.__notes__ == [f"captured as {bad.site}"]
        cuda._device.runtime.deviceSynchronize()
        studio.record([good])(1)
        assert studio.read(x).tolist() == [1]


def test_a_later_launch_does_not_take_away_the_shared_memory_of_an_earlier(cuda):
    x = np.zeros(1, np.float32)
    with opened_studio(cuda) as studio:
        large = mirror(studio, x, 13_000)
        studio.record([large, mirror(studio, x, 1)._replace(programs=large.programs)])(2)
        assert studio.read(x).tolist() == [4]
