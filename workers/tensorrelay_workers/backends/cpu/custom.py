"""Users' C."""

import struct
from typing import Any

from tensorrelay_workers.backends.custom import Call
from tensorrelay_workers.kernels import native
from tensorrelay_workers.kernels.declaration import Declaration
from tensorrelay_workers.kernels.source import KernelSource


class C:
    name = "c"

    def source(self, text: str, kernel: Declaration) -> KernelSource:
        return native.c_source(text, kernel)

    def caller(self, program: Any, kernel: Declaration) -> Call:
        codes = (parameter.code for parameter in kernel.parameters)
        slots = "".join(f"{code}{native.SLOT_BYTES - struct.calcsize(f'<{code}')}x" for code in codes)
        pack, entry = struct.Struct(f"<{slots}").pack, program.entry(native.ENTRY_SUFFIX)
        return lambda values, _: entry(pack(*values))
