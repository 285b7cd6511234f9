"""The CUDA back end with no GPU under it, to learn which kernels a GPU would ask for."""

from types import SimpleNamespace
from typing import Any

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.cuda.backend import CudaBackend
from tensorrelay_workers.backends.cuda.compiler import Nvrtc


class Planner(CudaBackend):
    """Only `compiler` and the `kernels` of a plan or a recorder can be used."""

    def __init__(self, cupy: Any, arch: int) -> None:
        Backend.__init__(self, None)
        self.compiler = Nvrtc(cupy, f"sm_{arch}")
        # The count of multiprocessors shapes grids, never code.
        absent: Any = SimpleNamespace(arch=arch, multiprocessors=1, blas=None, lt=None)
        self._device = self._libraries = absent
