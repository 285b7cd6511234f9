"""Canonical msgpack, for whatever is hashed or compared as bytes, and decoding under stated limits."""

from collections.abc import Callable
from typing import Any

import msgpack

from tensorrelay_workers.protocol.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16


def pack(value: Any) -> bytes:
    """Equal values give equal bytes: maps are sorted by key, and integers take their shortest form."""
    packed: bytes = msgpack.packb(_sorted(value))
    return packed


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [item if type(item) is int or type(item) is str else _sorted(item) for item in value]
    return value


def unpack(data: bytes, what: str, *, max_bytes: int = MAX_BYTES) -> Any:
    """Decodes one value, with arrays as tuples. `what` names it in the UsageError that bad data gets."""
    value = unpack_flat(data, what, max_bytes=max_bytes)
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for item in level
            if isinstance(item, tuple | dict)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return value
    raise UsageError(f"{what}: nested more than {MAX_DEPTH} deep")


def unpack_flat(
    data: bytes, what: str, *, max_bytes: int, ext_hook: Callable[[int, bytes], Any] = msgpack.ExtType
) -> Any:
    """`unpack` without the walk, for hot paths: msgpack itself refuses nesting past 1,024 levels."""
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise UsageError(f"{what}: expected bytes, got {type(data).__name__}")
    if len(data) > max_bytes:
        raise UsageError(f"{what}: {len(data):,} bytes is over the limit of {max_bytes:,}")
    try:
        return msgpack.unpackb(data, use_list=False, ext_hook=ext_hook)
    except msgpack.StackError:
        raise UsageError(f"{what}: nested more than {MAX_DEPTH} deep") from None
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise UsageError(f"{what}: not valid msgpack ({error or type(error).__name__})") from None
