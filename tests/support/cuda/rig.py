"""Opens the CUDA back end on the double or on a real GPU."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.base import Backend
from tests.support.cuda import importing
from tests.support.cuda.double import make_cupy
from tests.support.cuda.gpu import Gpu

DEVICES = ["cuda-double", pytest.param("cuda", marks=pytest.mark.gpu)]
"""Params for a fixture that calls `opened`."""


@contextmanager
def opened(device: str, *, memory_limit: int | None = None, gpu: Gpu | None = None) -> Iterator[Backend]:
    """On the double, `import cupy` gives the double until the block ends."""
    if device == "cuda":
        yield open_backend("cuda", threads=1, memory_limit=memory_limit)
    else:
        with importing(make_cupy(gpu or Gpu())):
            yield open_backend("cuda", threads=1, memory_limit=memory_limit)


@contextmanager
def kernel_names(backend: Backend) -> Iterator[list[str]]:
    """Gathers the names of the kernels that are loaded within it."""
    names: list[str] = []
    with mock.patch.object(backend, "load", wraps=backend.load) as load:
        yield names
    names += [call.args[0].name for call in load.call_args_list]


def real_cupy() -> ModuleType:
    cupy = importlib.import_module("cupy")
    assert hasattr(cupy, "__file__"), "the double is in CuPy's place"
    return cupy
