"""The CUDA kernels that are not elementwise, as templates beside this file, and their launch arguments.

A kernel has the name of its file and one parameter: a struct whose members all have eight bytes.
"""

import functools
import struct
from collections.abc import Mapping
from typing import NamedTuple

from tensorrelay_workers.kernels import render
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.layout import MAX_RANK, Shape

THREADS = 256


def source(
    name: str, defines: Mapping[str, int | str], *, headers: tuple[str, ...] = (), inputs: bytes = b""
) -> KernelSource:
    """The kernel in `name`.cu with these macros set. `inputs` are its packed compilation args, if any."""
    macros = "".join(f"#define {macro} {value}\n" for macro, value in defines.items())
    args = canonical.pack({"inputs": inputs, "defines": dict(defines)})
    return KernelSource(name, args, macros + _text(name, headers))


@functools.cache
def _text(name: str, headers: tuple[str, ...]) -> str:
    files = (render.packaged_text(__name__, file) for file in ("common.cuh", *headers, f"{name}.cu"))
    constants = f"#define THREADS {THREADS}\n#define MAX_RANK {MAX_RANK}\n"
    return render.prelude(render.CUDA) + constants + "\n".join(files)


def words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


class Axes(NamedTuple):
    """Leading axes that several tensors share: `Axes` in common.cuh."""

    shape: Shape
    strides: tuple[Shape, ...]
    """Those of each tensor."""

    @classmethod
    def of(cls, shape: Shape, *strides: Shape) -> "Axes":
        """The fewest axes that visit the same elements in the same order."""
        extents: list[int] = []
        steps: list[Shape] = []
        for extent, *inner in zip(shape, *strides, strict=True):
            if extent == 1:
                continue
            if steps and steps[-1] == tuple(extent * step for step in inner):
                extents[-1] *= extent
                steps[-1] = tuple(inner)
            else:
                extents.append(extent)
                steps.append(tuple(inner))
        return cls(tuple(extents), tuple(tuple(step[at] for step in steps) for at in range(len(strides))))

    def pack(self) -> bytes:
        rows = zip(self.shape, *self.strides, strict=True)
        packed = words(len(self.shape), *(value for row in rows for value in row))
        return packed.ljust(8 + 8 * MAX_RANK * (1 + len(self.strides)), b"\0")
