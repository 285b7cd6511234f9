"""Devices behind one interface. A back end is one folder whose package has `open_backend`."""

import importlib

from tensorrelay_workers.backends.base import Backend


def open_backend(device: str, *, threads: int, memory_limit: int | None, **options: str) -> Backend:
    """Imports only the back end asked for, so that a CPU worker never loads CuPy. `options` are its own."""
    module = importlib.import_module(f"{__name__}.{device}")
    backend: Backend = module.open_backend(threads=threads, memory_limit=memory_limit, **options)
    return backend
