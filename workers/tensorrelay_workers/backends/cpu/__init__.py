"""The CPU back end: generated C, and BLAS for dense products."""

from tensorrelay_workers.backends.cpu.backend import CpuBackend


def open_backend(*, threads: int, memory_limit: int | None) -> CpuBackend:
    return CpuBackend(threads, memory_limit)
