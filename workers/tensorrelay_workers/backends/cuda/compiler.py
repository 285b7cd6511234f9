"""CUDA C++ to cubins, by NVRTC."""

from typing import Any

from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.errors import CompileError


class Nvrtc:
    """Compiles for one architecture, such as `sm_90`, with or without a GPU at hand.

    It goes through CuPy's binding, since CuPy 14.2 does not bring `cuda-bindings` with it. A cubin rather
    than PTX loads without the driver's own compiler, so also on a driver that is older than NVRTC.
    """

    def __init__(self, cupy: Any, target: str) -> None:
        self._nvrtc = cupy.cuda.nvrtc
        self.version = "nvrtc {}.{}".format(*self._nvrtc.getVersion())
        self.target = target
        self.options: tuple[str, ...] = ("--std=c++17", f"--gpu-architecture={target}")

    def compile(self, source: KernelSource) -> bytes:
        nvrtc = self._nvrtc
        program = nvrtc.createProgram(source.text, f"{source.name}.cu", (), ())
        try:
            nvrtc.compileProgram(program, (*self.options, *source.options))
            cubin: bytes = nvrtc.getCUBIN(program)
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise CompileError(f"{source.name} did not compile for {self.target} ({error}):\n{log}") from None
        finally:
            nvrtc.destroyProgram(program)
        return cubin
