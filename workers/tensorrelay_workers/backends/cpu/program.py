"""A compiled kernel, loaded into this process."""

import ctypes
import itertools
import os
import tempfile
from collections.abc import Callable

from tensorrelay_workers.backends.trace import Call, open_trace
from tensorrelay_workers.protocol.errors import CompileError

Entry = Callable[[bytes], None]

_RELEASING = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_HOLDING = ctypes.PYFUNCTYPE(None, ctypes.c_char_p)
_serials = itertools.count()


class Program:
    def __init__(self, name: str, binary: bytes) -> None:
        self.name = name
        try:
            self._library = _open(binary)
        except OSError as error:
            raise CompileError(f"cannot load the compiled kernel {name}: {error}") from error

    def entry(self, suffix: str = "", *, brief: bool = False) -> Entry:
        """The `function`, or under a trace one that notes its calls. Choosing here costs a launch nothing."""
        function, trace = self.function(suffix, brief=brief), open_trace()
        if trace is None:
            return function
        return lambda packed: trace.calls.append(Call(function, packed, brief))

    def function(self, suffix: str = "", *, brief: bool = False) -> Entry:
        """A function that takes its argument struct as bytes.

        A `brief` one keeps the GIL: getting it back from a busy thread would take far longer than the call.
        """
        return (_HOLDING if brief else _RELEASING)((self.name + suffix, self._library))


def _open(binary: bytes) -> ctypes.CDLL:
    # The loader answers a path that it has seen with the library it found then, so no path may repeat.
    serial = next(_serials)
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        # A file in memory needs no folder that is writable and allows execution. Descriptor numbers do
        # repeat, so the serial is spelt in path components that lead nowhere.
        with open(os.memfd_create("tensorrelay-kernel"), "wb") as memory:
            memory.write(binary)
            memory.flush()
            detour = "".join("./" if bit == "1" else "/" for bit in f"{serial:b}")
            return ctypes.CDLL(f"/proc/self/fd/{detour}{memory.fileno()}")
    with tempfile.NamedTemporaryFile(prefix=f"tensorrelay-{serial}-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)
