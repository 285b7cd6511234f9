"""A kernel as the cache and the compilers see it."""

from typing import NamedTuple


class KernelSource(NamedTuple):
    name: str
    """The family, for messages and listings."""
    args: bytes
    """Its compilation args, as canonical msgpack."""
    text: str
    """The whole translation unit. It includes no file but the compiler's own headers."""
    options: tuple[str, ...] = ()
    """Compiler options beyond those that `Compiler.options` gives every kernel."""
