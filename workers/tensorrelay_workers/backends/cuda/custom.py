"""Users' CUDA C."""

import functools
import importlib
import re
import struct
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends.cuda.compiler import SPECIFIC
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.custom import Call
from tensorrelay_workers.kernels import includes, native
from tensorrelay_workers.kernels.declaration import Declaration
from tensorrelay_workers.kernels.source import KernelSource

_ASSEMBLY = re.compile(r"\b(__)?asm(__)?\b")


class CudaC:
    name = "cuda"

    def __init__(self, device: Device) -> None:
        self._device = device

    def source(self, text: str, kernel: Declaration) -> KernelSource:
        source = native.cuda_source(text, kernel)
        reads_files = includes.reads_files(source)
        headers = _headers() if reads_files else ()
        # Such instructions are only written in assembly, which may lie in a header.
        return source._replace(options=(*headers, SPECIFIC) if reads_files or _ASSEMBLY.search(text) else ())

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
    """The options that find the toolkit's headers, such as cuda_fp16.h, where they are installed.

    In wheels, those under crt/ that mma.h needs lie apart from the rest.
    """
    find = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory
    return tuple(f"-I{folder}" for folder in dict.fromkeys(map(find, ("cudart", "nvcc"))) if folder)
