"""Users' CUDA C."""

import functools
import importlib
import struct
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.custom import Call
from tensorrelay_workers.kernels import includes, native
from tensorrelay_workers.kernels.declaration import Declaration
from tensorrelay_workers.kernels.source import KernelSource


class CudaC:
    name = "cuda"

    def __init__(self, device: Device) -> None:
        self._device = device

    def source(self, text: str, kernel: Declaration) -> KernelSource:
        source = native.cuda_source(text, kernel)
        return source._replace(options=_headers()) if includes.reads_files(source) else source

    def caller(self, program: Any, kernel: Declaration) -> Call:
        device = self._device
        packers = [struct.Struct(f"<{parameter.code}").pack for parameter in kernel.parameters]

        def call(values: Sequence[Any], geometry: Sequence[int]) -> None:
            *sizes, shared = geometry
            if not all(sizes):
                return
            parameters = [pack(value) for pack, value in zip(packers, values, strict=True)]
            device.allow_shared(program, shared)
            device.start(program, geometry, parameters)

        return call


@functools.cache
def _headers() -> tuple[str, ...]:
    """The option that finds the toolkit's headers, such as cuda_fp16.h, where they are installed."""
    try:
        folder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    except (ImportError, AttributeError, RuntimeError):
        return ()
    return (f"-I{folder}",) if folder else ()
