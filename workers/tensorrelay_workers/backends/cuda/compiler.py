"""CUDA C++ to cubins, by NVRTC."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorrelay_workers.kernels import includes
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.errors import CompileError

SPECIFIC = "--architecture-specific"
"""As an option of a source, it asks for the instructions that only this very GPU has, such as `wgmma`."""
_OLDEST_SPECIFIC = 90
_CCCL = ("cub", "thrust", "libcudacxx")


class Nvrtc:
    """Compiles for one architecture, such as `sm_90`, with or without a GPU at hand.

    It goes through CuPy's binding, since CuPy 14.2 does not bring `cuda-bindings` with it. A cubin rather
    than PTX loads without the driver's own compiler, so also on a driver that is older than NVRTC.
    """

    def __init__(self, cupy: Any, target: str) -> None:
        self._nvrtc = cupy.cuda.nvrtc
        self._cupy = cupy
        self.target = target
        self.options: tuple[str, ...] = ("--std=c++17", f"--gpu-architecture={target}")

    @functools.cached_property
    def version(self) -> str:
        """NVRTC states its patch release, which may fix wrong code, only in the PTX that it writes."""
        ptx = self._translate(KernelSource("empty", b"", ""), self._nvrtc.getPTX)
        release = re.search(rb", V(\d[\d.]*)", ptx)
        return f"nvrtc {release[1].decode() if release else '{}.{}'.format(*self._nvrtc.getVersion())}"

    def included(self, source: KernelSource) -> bytes | None:
        if includes.is_opaque(source):
            return None
        if not includes.reads_files(source):
            return b""
        # CuPy's version stands for the thousands of headers that come with it.
        digest = includes.scan(source)
        return digest and digest + self._cupy.__version__.encode()

    def compile(self, source: KernelSource) -> bytes:
        return self._translate(source, self._nvrtc.getCUBIN)

    def _options(self, source: KernelSource) -> tuple[str, ...]:
        standard, architecture = self.options
        if SPECIFIC in source.options and int(self.target.removeprefix("sm_")) >= _OLDEST_SPECIFIC:
            architecture += "a"
        roots = self._cupy.__path__ if includes.reads_files(source) else ()
        folders = [f"-I{Path(root, '_core/include/cupy/_cccl', name)}" for root in roots for name in _CCCL]
        return (standard, architecture, *folders, *(each for each in source.options if each != SPECIFIC))

    def _translate(self, source: KernelSource, output: Callable[[int], bytes]) -> bytes:
        nvrtc = self._nvrtc
        program = nvrtc.createProgram(source.text, f"{source.name}.cu", (), ())
        try:
            nvrtc.compileProgram(program, self._options(source))
            return output(program)
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise CompileError(f"{source.name} did not compile for {self.target} ({error}):\n{log}") from None
        finally:
            nvrtc.destroyProgram(program)
