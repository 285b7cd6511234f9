"""The real CuPy and NVRTC under our cache, and the back end on the double."""

from unittest import mock

import numpy as np
import pytest

from tensorrelay_workers.backends.cuda.cupy_cache import CupyCache
from tensorrelay_workers.cache.counters import Counters
from tensorrelay_workers.cache.disk import Disk
from tensorrelay_workers.cache.tiers import Tiers
from tensorrelay_workers.loading.loader import Loader
from tensorrelay_workers.protocol.errors import CompileError
from tensorrelay_workers.protocol.layout import Layout
from tests.cache.rig import Cluster
from tests.support.cuda.rig import opened, real_cupy

KERNEL = 'extern "C" __global__ void twice(float *x) { *x *= 2; }'


@pytest.fixture
def tiers(tmp_path):
    return lambda **options: Tiers(Disk(tmp_path / "kernels"), Cluster(), Counters(), **options)


@pytest.fixture
def through_cupy(monkeypatch):
    """Compiles as `RawKernel` and the ufuncs do, and gives the cubin that CuPy would load."""
    compiler = real_cupy().cuda.compiler
    monkeypatch.setattr(compiler, "_kernel_cache_backend", compiler._kernel_cache_backend)
    # Only loading a cubin, and memoising by the current device, need a GPU.
    monkeypatch.setattr(compiler, "function", mock.Mock())
    monkeypatch.setattr(
        compiler, "_get_arch_for_options_for_nvrtc", lambda arch: (f"-arch=sm_{arch}", "cubin")
    )

    def build(tiers, source=KERNEL, arch="90"):
        CupyCache(real_cupy(), tiers, f"sm_{arch}")
        return compiler._compile_module_with_cache(source, arch=arch).load.call_args.args[0]

    return build


def counts(tiers):
    return tuple(tiers.counters.snapshot().values())


def test_cupy_compiles_once_for_each_architecture(tiers, through_cupy):
    first, second = tiers(), tiers()
    cubin = through_cupy(first)
    assert [(each.name, each.binary) for each in first.cluster.offered.values()] == [("twice", cubin)]
    assert through_cupy(second) == cubin
    assert through_cupy(second, arch="80") != cubin
    assert (counts(first), counts(second)) == ((1, 0, 0), (1, 1, 0))
    assert not first.cluster.held


def test_cupy_may_not_compile_either(tiers, through_cupy):
    strict = tiers(may_compile=False)
    with pytest.raises(CompileError, match="CuPy"):
        through_cupy(strict)
    assert not strict.cluster.held


def test_a_cupy_kernel_with_a_users_header_is_never_served_stale(tiers, through_cupy, tmp_path):
    cubins = set()
    for value in 2, 3:
        (tmp_path / "x.h").write_text(f"#define X {value}")
        cubins.add(through_cupy(tiers(), f'#include "{tmp_path}/x.h"\n' + KERNEL.replace("2", "X")))
    assert len(cubins) == 2


def test_the_end_of_a_call_frees_the_lease_of_a_compile_that_failed(tiers):
    own, hook = tiers(), mock.Mock()
    with opened("cuda-double") as backend:
        backend._device.cupy.cuda.compiler = mock.Mock(_set_kernel_cache_backend=hook)
        Loader(None, backend, own)
        with backend.user_code():
            assert hook.call_args.args[0].load("name.cubin") is None
            assert own.cluster.held
    assert not own.cluster.held


def test_the_kernel_of_a_strided_transfer_is_cached_and_can_be_forbidden(tiers):
    def transfer(tiers):
        with opened("cuda-double") as backend:
            Loader(None, backend, tiers)
            block, layout = backend.allocate(24), Layout.dense("int32", (2, 3)).permute((1, 0))
            backend.upload(block, layout, host := np.arange(6, dtype=np.int32).reshape(3, 2))
            back = backend.download(block, layout)
            backend.fence()()
        np.testing.assert_array_equal(back, host)
        return counts(tiers)

    with pytest.raises(CompileError, match="transfer for sm_"):
        transfer(tiers(may_compile=False))
    assert transfer(tiers()) == (1, 0, 0)
    assert transfer(tiers(may_compile=False)) == (0, 1, 0)
