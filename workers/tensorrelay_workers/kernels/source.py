"""A kernel as the cache and the compilers see it."""

import sys
from typing import NamedTuple, Protocol, Self


class _Fields(NamedTuple):
    name: str
    """The family, for messages and listings."""
    args: bytes
    """Its compilation args, as canonical msgpack."""
    text: str
    """The translation unit. Files that it includes go into its cache key."""
    options: tuple[str, ...] = ()
    """Compiler options beyond those that `Compiler.options` gives every kernel."""
    edition: int = 0
    """A worker reads the included files once for each edition. It is no part of the key."""


class KernelSource(_Fields):
    __slots__ = ()

    def __new__(
        cls, name: str, args: bytes, text: str, options: tuple[str, ...] = (), edition: int = 0
    ) -> Self:
        # Thousands of plans may name one kernel, and copies of its text would be half of their memory.
        return super().__new__(cls, name, args, sys.intern(text), options, edition)


class Compiler(Protocol):
    """Its three attributes are part of every cache key. It needs no device."""

    @property
    def version(self) -> str: ...

    @property
    def target(self) -> str:
        """Resolved, such as `sm_90` or `x86_64_v3`."""

    @property
    def options(self) -> tuple[str, ...]: ...

    def included(self, source: KernelSource) -> bytes | None:
        """A digest of the files that it reads, for the key. None if they cannot all be known."""

    def compile(self, source: KernelSource) -> bytes:
        """Raises CompileError with the compiler's log."""
