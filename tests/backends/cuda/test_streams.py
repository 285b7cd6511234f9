"""Transfers and fences: what keeps work on three streams and the host in order."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from tensorrelay_workers.backends.base import DeviceLostError
from tensorrelay_workers.backends.cuda import ring, transfers
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature
from tests.support import device


@pytest.fixture
def small_rings(monkeypatch):
    """Asked for before the back end, it makes modest arrays lap the rings."""
    monkeypatch.setattr(ring, "RING_BYTES", 8192)
    monkeypatch.setattr(ring, "MAX_SLOTS", 6)
    monkeypatch.setattr(transfers, "CHUNK_BYTES", 2400)
    monkeypatch.setattr(transfers, "SMALL_BYTES", 256)


def put(backend, host):
    layout = Layout.dense(host.dtype.name, host.shape)
    block = backend.allocate(layout.nbytes)
    backend.upload(block, layout, host)
    return block, layout


def get(backend, block, layout):
    result = backend.download(block, layout)
    backend.fence()()
    return result


def copy(backend, src, dst):
    operands = Operand("src", READ, 0, src[1]), Operand("dst", WRITE, 1, dst[1])
    device.bind(backend, Signature("copy", operands, {}))((src[0], dst[0]), ())


def round_trip(backend, size):
    """Whether values come back through an upload, a kernel and a download."""
    host = np.random.default_rng(size).integers(1, 1 << 30, size, "int32")
    source = put(backend, host)
    target = backend.allocate(host.nbytes), source[1]
    copy(backend, source, target)
    return np.array_equal(get(backend, *target), host)


@pytest.mark.parametrize("size", [1, 20_000, 20_000_003])
def test_values_survive_a_round_trip_that_is_small_chunked_or_longer_than_the_rings(cuda, size):
    assert round_trip(cuda, size)


def test_transfers_of_mixed_sizes_share_the_rings_without_a_fence_between_them(small_rings, cuda):
    rng = np.random.default_rng(0)
    hosts = [rng.integers(0, 256, size, "uint8") for size in rng.choice([0, 1, 200, 300, 2400, 9000], 300)]
    results = [cuda.download(*put(cuda, host)) for host in hosts]
    cuda.fence()()
    assert all(map(np.array_equal, results, hosts))


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "int64"])
@pytest.mark.parametrize("view", [lambda a: a.T, lambda a: a[::-2, 1:, ::3], lambda a: a[2, 3, 4, ...]])
def test_strided_tensors_and_host_arrays_move_in_chunks(small_rings, cuda, dtype, view):
    whole, update = device.sample(dtype, (5, 7, 331)), device.sample(dtype, (5, 7, 331), seed=1)
    block, dense = put(cuda, whole)
    layout = device.layout_of(view(whole))
    assert get(cuda, block, layout).tobytes() == view(whole).tobytes()
    cuda.upload(block, layout, view(update))
    view(whole)[...] = view(update)
    assert get(cuda, block, dense).tobytes() == whole.tobytes()


def test_a_host_array_may_change_as_soon_as_its_upload_returns(cuda):
    host = np.arange(100_000)
    tensor = put(cuda, host)
    host[:] = 0
    assert np.array_equal(get(cuda, *tensor), np.arange(100_000))


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_download_is_unharmed_by_a_later_write_or_by_reuse_of_its_block(cuda, size):
    block, layout = put(cuda, np.arange(size))
    result = cuda.download(block, layout)
    cuda.clear(block)
    cuda.free(block)
    again = put(cuda, np.full(size, 7))
    assert (get(cuda, *again) == 7).all()
    assert np.array_equal(result, np.arange(size))


def test_a_fence_covers_downloads_whose_own_fence_nobody_waited_for(cuda):
    result = cuda.download(*put(cuda, np.arange(100_000)))
    cuda.fence()
    cuda.fence()()
    assert np.array_equal(result, np.arange(100_000))


def test_ops_may_come_from_any_thread_while_others_wait_on_fences(small_rings, cuda):
    def step(seed):
        host = device.sample("int16", 3000, seed)
        source, target = put(cuda, host), put(cuda, np.zeros_like(host))
        copy(cuda, source, target)
        return host, cuda.download(*target), cuda.fence()

    def verify(host, result, wait):
        wait()
        return np.array_equal(result, host)

    with ThreadPoolExecutor(4) as waiters:
        verdicts = []
        for seed in range(40):
            with ThreadPoolExecutor(1) as fresh:
                verdicts.append(waiters.submit(verify, *fresh.submit(step, seed).result()))
        assert all(verdict.result() for verdict in verdicts)


@pytest.mark.parametrize("waiter", ["compute", "download"])
def test_the_double_notices_a_stream_that_does_not_wait(doubled, monkeypatch, waiter):
    assert round_trip(doubled, 50_000)
    stream = doubled._device.stream if waiter == "compute" else doubled._transfers._down.stream
    monkeypatch.setattr(stream, "wait_event", lambda event: None)
    assert not round_trip(doubled, 50_001)


def test_the_double_notices_pinned_memory_that_is_reused_too_soon(small_rings, doubled, monkeypatch):
    assert round_trip(doubled, 5000)
    up = doubled._transfers._up
    monkeypatch.setattr(up, "_retire_oldest", up._slots.popleft)
    assert not round_trip(doubled, 5001)


def test_the_double_notices_a_fence_that_does_not_wait(doubled, monkeypatch):
    monkeypatch.setattr(sys.modules["cupy"].cuda.Event, "synchronize", lambda event: None)
    assert not round_trip(doubled, 10)


def test_the_double_notices_a_library_call_on_the_wrong_stream(doubled, monkeypatch):
    blas = doubled._libraries.blas
    use = blas._use
    monkeypatch.setattr(blas, "_use", lambda stream: use(0))
    ones, out = np.ones((3, 3), "float32"), np.zeros((3, 3), "float32")
    device.matmul(doubled, ones, ones, out)
    assert not (out == 3).any()


def test_an_upload_crosses_the_bus_without_waiting_for_earlier_kernels(doubled, gpu):
    tensor = put(doubled, np.arange(100_000))
    doubled.fence()()
    doubled.clear(tensor[0])
    compute = gpu.queues[doubled._device.stream.ptr]
    before = compute.finished
    put(doubled, np.arange(100_000))
    gpu.reach(gpu.point(doubled._transfers._up.stream.ptr))
    assert compute.finished == before


def test_kernels_run_on_while_an_earlier_download_crosses_the_bus(doubled, gpu):
    tensor = put(doubled, np.arange(100_000))
    doubled.download(*tensor)
    doubled.clear(tensor[0])
    gpu.reach(gpu.point(doubled._device.stream.ptr))
    assert gpu.queues[doubled._transfers._down.stream.ptr].finished == 0


def test_no_op_synchronises_the_device_spins_or_pins_more_memory(small_rings, doubled, gpu):
    before = gpu.device_synchronisations, gpu.pinned.nbytes
    assert round_trip(doubled, 50_000)
    x = device.sample("float32", (40, 40))
    device.matmul(doubled, x, x, x, rhs_scale=x[0])
    device.topk(doubled, x, 3)
    assert (gpu.device_synchronisations, gpu.pinned.nbytes) == before
    assert gpu.spinning_waits == 0


def test_more_than_the_device_has_is_refused_and_the_back_end_lives(cuda):
    with pytest.raises(OutOfMemoryError, match="what the device has room for"):
        cuda.allocate(1 << 46)
    cuda.check()
    assert cuda.used == 0
    assert round_trip(cuda, 100)


def test_a_sticky_error_is_a_lost_device_for_the_wait_the_next_fence_and_the_check(doubled):
    block, layout = put(doubled, np.zeros(16, "int32"))
    past_the_end = layout._replace(offset=16)
    copy(doubled, put(doubled, np.ones(16, "int32")), (block, past_the_end))
    doubled.check()
    for call in (doubled.fence(), doubled.fence, doubled.check):
        with pytest.raises(DeviceLostError, match="cudaErrorIllegalAddress"):
            call()


def test_a_users_function_works_on_the_tensor_itself_in_stream_order(cuda):
    host = np.arange(24, dtype="float32").reshape(4, 6)
    block, dense = put(cuda, host)

    def function():
        with cuda.user_code():
            array = cuda.array(block, device.layout_of(host[::-1, 1::2]), writable=True)
            assert type(array).__module__.startswith("cupy")
            array *= 2
            array[0] = array[1] + 1
            return float(array.sum())

    with ThreadPoolExecutor(1) as other_thread:
        total = other_thread.submit(function).result()
    expected = host[::-1, 1::2]
    expected *= 2
    expected[0] = expected[1] + 1
    assert total == expected.sum()
    assert np.array_equal(get(cuda, block, dense), host)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_users_function_gets_every_dtype_as_itself(cuda, dtype, shape):
    host = device.sample(dtype, shape)
    with cuda.user_code():
        array = cuda.array(*put(cuda, host), writable=False)
        assert (array.dtype, array.shape) == (host.dtype, shape)
        assert array.get().tobytes() == host.tobytes()


def test_an_array_that_a_function_keeps_never_shows_another_tensor(cuda):
    block, layout = put(cuda, np.arange(100))
    kept = cuda.array(block, layout, writable=False)
    cuda.free(block)
    put(cuda, np.zeros(100, "int64"))
    with cuda.user_code():
        assert np.array_equal(kept.get(), np.arange(100))


@pytest.mark.parametrize("has_cuda", [True, False])
def test_pytorch_is_put_on_the_workers_stream_if_it_is_imported_and_has_cuda(doubled, monkeypatch, has_cuda):
    current = []

    @contextmanager
    def stream(external):
        current.append(external)
        yield
        current.pop()

    api = SimpleNamespace(
        is_available=lambda: has_cuda, ExternalStream=lambda ptr, device: ptr, stream=stream
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=api))
    with doubled.user_code():
        assert current == [sys.modules["cupy"].cuda.get_current_stream().ptr] * has_cuda
    assert current == []
