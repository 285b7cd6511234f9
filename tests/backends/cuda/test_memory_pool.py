"""What a worker holds from its card, and when it gives that back."""

import gc
import time

import pytest

from tensorrelay_workers.backends.cuda import memory
from tests.support.cuda.double import make_cupy
from tests.support.cuda.gpu import Gpu
from tests.support.cuda.rig import opened

MIB = 1 << 20
OWN = 96 * MIB
"""Of each back end: its rings and cuBLAS's workspace."""


@pytest.fixture(autouse=True)
def _little_slack(monkeypatch):
    monkeypatch.setattr(memory, "SLACK_BYTES", MIB // 4)


@pytest.fixture(params=[True, False], ids=["ordered", "plain"])
def card(request):
    gpu = Gpu(80 * MIB + 2 * OWN)
    gpu.has_pools = request.param
    return gpu


def test_the_doubles_own_pool_lets_a_small_block_pin_a_large_one_as_cupys_does():
    gpu = Gpu(80 * MIB)
    pool = make_cupy(gpu).cuda.MemoryPool()
    pool.malloc(44 * MIB)
    small = pool.malloc(1024)
    with pytest.raises(MemoryError):
        pool.malloc(48 * MIB)
    del small
    pool.malloc(48 * MIB)


def test_the_doubles_pool_keeps_a_block_whose_pointer_ends_in_a_reference_cycle():
    cuda = make_cupy(Gpu()).cuda
    pool = cuda.MemoryPool(cuda.malloc_async)
    cycle = [pool.malloc(64)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    one, other = pool.malloc(64), pool.malloc(64)
    assert one.ptr != other.ptr


def test_a_small_tensor_pins_no_large_block(card):
    with opened("cuda-double", gpu=card) as backend, opened("cuda-double", gpu=card):
        backend.free(backend.allocate(44 * MIB))
        small = backend.allocate(1024)
        assert backend.allocate(48 * MIB).address != small.address


@pytest.mark.parametrize("sizes", [(8, 12, 16, 33), (0.25, 0.5, 1)])
def test_a_memory_limit_divides_a_card(sizes):
    card = Gpu(80 * MIB + OWN)
    with opened("cuda-double", gpu=card, memory_limit=34 * MIB) as backend:
        for size in sizes:
            blocks = [backend.allocate(int(size * MIB)) for _ in range(int(34 // size))]
            assert card.room() >= 45 * MIB
            for block in blocks:
                backend.clear(block)
                backend.free(block)


def test_a_loop_at_its_limit_waits_for_nothing():
    card = Gpu()
    with opened("cuda-double", gpu=card, memory_limit=32 * MIB) as backend:
        for _ in range(5):
            for block in [backend.allocate(16 * MIB) for _ in range(2)]:
                backend.clear(block)
                backend.free(block)
        assert card.queues[backend._device.stream.ptr].finished == 0


@pytest.mark.parametrize(("mebibytes", "is_returned"), [(50, True), (20, False)])
def test_a_busy_worker_keeps_idle_memory_unless_the_card_has_less_left(mebibytes, is_returned):
    card = Gpu(80 * MIB + OWN)
    with opened("cuda-double", gpu=card) as backend:
        backend.free(backend.allocate(mebibytes * MIB))
        backend.fence()()
        assert (card.room() == 80 * MIB) == is_returned


def test_a_functions_arrays_use_the_memory_that_tensors_have_freed(card):
    with opened("cuda-double", gpu=card) as backend, opened("cuda-double", gpu=card):
        backend.free(backend.allocate(50 * MIB))
        with backend.user_code():
            assert backend._device.cupy.ndarray((60 * MIB,), "uint8").nbytes == 60 * MIB


def test_an_idle_worker_gives_back_what_it_has_dropped(executors):
    def held():
        import cupy

        runtime = cupy.cuda.runtime
        return runtime.memPoolGetAttribute(
            runtime.deviceGetMemPool(0), runtime.cudaMemPoolAttrReservedMemCurrent
        )

    ex = executors("cuda")
    x = ex.zeros(128 * MIB, dtype="uint8")
    x.token.result(60)
    before, deadline = ex.call(held, on=0).result(60), time.monotonic() + 60
    del x
    while ex.call(held, on=0).result(60) > before - 96 * MIB:
        assert time.monotonic() < deadline
        time.sleep(1.2)
