"""NVIDIA GPUs: CuPy memory, streams and events, NVRTC cubins and cuBLAS.

CuPy is imported by `open_backend` alone, and reaches the other modules as an argument.
"""

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.cuda.backend import CudaBackend
from tensorrelay_workers.backends.cuda.toolkit import find_toolkit
from tensorrelay_workers.protocol.errors import UsageError


def open_backend(*, threads: int, memory_limit: int | None, card: str | None = None) -> Backend:
    """Opens `card`, or else the first visible GPU. Raises UsageError if it is unusable."""
    toolkit = find_toolkit(card)
    try:
        return CudaBackend(toolkit, memory_limit)
    except (RuntimeError, MemoryError) as error:
        # CuPy's runtime, driver and cuBLAS errors are all RuntimeErrors.
        raise UsageError(
            f"cuda: the GPU could not be opened ({error}). `nvidia-smi` shows whether another process has "
            'filled it or holds it in exclusive mode; device="cpu" runs without it.'
        ) from None
