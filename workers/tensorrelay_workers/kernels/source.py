"""A kernel as the cache and the compilers see it."""

from typing import NamedTuple


class KernelSource(NamedTuple):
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
