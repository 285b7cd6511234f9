"""CuPy's own names."""

import time

import numpy
import pytest

import tensorrelay as tr
import tensorrelay.numpy as cp
from tests.namespace.table import block

WAITS = {
    "null stream": lambda x: cp.cuda.Stream.null.synchronize(),
    "current stream": lambda x: cp.cuda.get_current_stream().synchronize(),
    "stream": lambda x: cp.cuda.stream.Stream(non_blocking=True).use().done,
    "device": lambda x: cp.cuda.Device(x.device.id).use().synchronize(),
    "runtime": lambda x: cp.cuda.runtime.deviceSynchronize(),
    "event": lambda x: cp.cuda.Stream.null.record().synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_way_to_synchronize_waits_for_all_work(wait):
    with block(2), cp.cuda.Device(0), cp.cuda.Stream():
        x = cp.ones(4) * 2
        WAITS[wait](x)
        assert repr(x).endswith("ready>")


def test_events_time_the_work_between_them_and_no_other():
    with block(1) as ex:
        start, end = cp.cuda.Event(), cp.cuda.Event()
        before = ex.call(time.sleep, 0.01)
        start.record()
        assert before.done()
        ex.call(time.sleep, 0.02)
        end.record()
        end.synchronize()
        assert cp.cuda.get_elapsed_time(start, end) >= 20
        with pytest.raises(tr.UsageError, match="recorded"):
            cp.cuda.get_elapsed_time(start, cp.cuda.Event())


def test_a_devices_block_puts_new_arrays_on_its_executor(executors):
    with block(executors("cpu")):
        x = cp.ones(1)
        with block(executors("cuda")):
            with x.device:
                assert cp.ones(1).device == x.device
            assert cp.ones(1).device != x.device
        assert cp.ones(1).device == x.device


def test_the_pool_counts_the_live_tensors():
    with block(2):
        pool, x = cp.get_default_memory_pool(), cp.zeros(1024)
        assert pool.used_bytes() == x.nbytes
        del x
        pool.free_all_blocks()
        cp.get_default_pinned_memory_pool().free_all_blocks()
        assert pool.used_bytes() == 0


def test_arrays_go_to_and_from_the_host_and_name_their_module():
    host, out = numpy.arange(6.0).reshape(3, 2), numpy.empty((3, 2))
    with block(2):
        x = cp.empty((3, 2))
        x.set(host)
        assert cp.fuse(kernel_name="twice")(cp.fuse(lambda x: x * 2))(x).get(out=out) is out
        assert (out == host * 2).all()
        assert cp.asnumpy(x, order="F").flags.f_contiguous
        assert (cp.get_array_module(1, x), cp.get_array_module(host)) == (cp, numpy)
        drawn = cp.random.randn(2, dtype=cp.float32), cp.random.gamma(2, size=2, dtype=cp.float32)
        assert [each.dtype for each in drawn] == ["float32"] * 2
        with pytest.raises(TypeError, match="must agree"):
            x.set(host.astype("float32"))
        with pytest.raises(ValueError, match="must agree"):
            x.get(out=out.T)


def test_what_has_no_meaning_here_shows_our_way():
    for owner, name, way in [
        (cp, "RawKernel", "ex.launch"),
        (cp, "ElementwiseKernel", "fused"),
        (cp.cuda, "set_allocator", "memory_limit"),
        (cp.get_default_memory_pool(), "total_bytes", "used_bytes"),
    ]:
        with pytest.raises(AttributeError, match=way):
            getattr(owner, name)
    with pytest.raises(tr.UsageError, match="whole executor"):
        cp.cuda.Device(1)
