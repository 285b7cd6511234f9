"""A GPU that cannot be used is a loud error that names the cause and the remedy."""

import os
import subprocess
import sys

import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.protocol.errors import UsageError
from tests.support.cuda import importing
from tests.support.cuda.api import CUDARuntimeError
from tests.support.cuda.double import make_cupy
from tests.support.cuda.gpu import Gpu


def refusal(cupy, **options):
    with importing(cupy), pytest.raises(UsageError) as caught:
        open_backend("cuda", threads=1, memory_limit=None, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def raising(error):
    def function(*args):
        raise error

    return function


def test_without_cupy_the_error_names_both_extras():
    message = refusal(None)
    assert all(part in message for part in ("not installed", 'pip install ".[cuda12]"', '".[cuda13]"'))


@pytest.mark.parametrize(
    ("changes", "cause", "remedy"),
    [
        ({"__version__": "13.6.0"}, "CuPy 13.6.0 is older than 14.2", ".[cuda12]"),
        ({"__version__": "14.1.1"}, "older than 14.2", ".[cuda13]"),
        ({"cuda.runtime.driverGetVersion": lambda: 0}, "no NVIDIA driver", "container"),
        ({"cuda.runtime.driverGetVersion": lambda: 11080}, "only CUDA 11", "Update"),
        ({"cuda.driver.get_build_version": lambda: 13000}, "built for CUDA 13", ".[cuda12]"),
        ({"cuda.runtime.setDevice": raising(CUDARuntimeError(100))}, "NoDevice", "CUDA_VISIBLE_DEVICES"),
        ({"cuda.Device.compute_capability": "61"}, "sm_61", "sm_70"),
        ({"cuda.Device.compute_capability": "120"}, "cannot compile for this GPU, sm_120", ".[cuda12]"),
        ({"cuda.nvrtc.getVersion": lambda: (13, 0)}, "CUDA 12 driver cannot load", ".[cuda12]"),
        ({"cuda.nvrtc.getVersion": raising(OSError("no\nlibnvrtc"))}, "NVRTC for CUDA 12", ".[cuda12]"),
        (
            {"cuda.nvrtc.getVersion": raising(OSError()), "cuda.runtime.driverGetVersion": lambda: 13000},
            "NVRTC for CUDA 12 is missing",
            'uninstall cupy-cuda12x`, then `pip install ".[cuda13]"',
        ),
        ({"cuda.Memory": raising(CUDARuntimeError(2))}, "MemoryAllocation", "nvidia-smi"),
    ],
)
def test_each_fault_is_named_with_its_remedy(changes, cause, remedy):
    cupy = make_cupy(Gpu())
    for path, value in changes.items():
        *owners, name = path.split(".")
        owner = cupy
        for each in owners:
            owner = getattr(owner, each)
        setattr(owner, name, value)
    message = refusal(cupy)
    assert cause in message
    assert remedy in message


def test_a_missing_cublas_is_found_at_the_start_rather_than_at_the_first_matmul():
    cupy = make_cupy(Gpu())
    del cupy.cuda.cublas
    assert "cuBLAS for CUDA 12 is missing" in refusal(cupy)


def test_a_card_that_ray_chose_after_cuda_had_started_is_not_mistaken_for_the_first(monkeypatch):
    cupy = make_cupy(Gpu())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert cupy.cuda.runtime.getDeviceCount() == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    assert "before Ray gave it GPU 5" in refusal(cupy, card="5")


def test_a_full_card_is_named():
    assert "cudaErrorMemoryAllocation" in refusal(make_cupy(Gpu(capacity=1024)))


def test_the_real_cupy_with_no_visible_gpu_gives_a_usage_error():
    program = "from tensorrelay_workers.backends import *; open_backend('cuda', threads=1, memory_limit=None)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "UsageError: cuda: " in done.stderr.splitlines()[-1]
