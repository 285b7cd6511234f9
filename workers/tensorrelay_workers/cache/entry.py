"""A compiled kernel as bytes: one flat msgpack map, with a checksum over all of its other fields.

Bundles hold entries, so `decode` must read every format that a release has written.
"""

import hashlib
import re
from typing import Any, NamedTuple

import msgpack

from tensorrelay_workers.protocol import canonical

FORMAT = 1
MAX_BYTES = 64 << 20
KEY = re.compile("[0-9a-f]{64}")

_MAX_TEXT = 4096


class MalformedError(Exception):
    """Its message completes "the entry ..."."""


class Entry(NamedTuple):
    key: str
    name: str
    target: str
    compiler: str
    binary: bytes

    def encode(self) -> bytes:
        # The labels are only for listings, so one that would not decode is cut short instead.
        labels = {name: getattr(self, name)[: _MAX_TEXT // 4] for name in ("name", "target", "compiler")}
        fields = {"format": FORMAT, **self._asdict(), **labels}
        return canonical.pack({**fields, "sha256": _checksum(fields)})

    @classmethod
    def decode(cls, data: bytes) -> "Entry":
        if len(data) > MAX_BYTES:
            raise MalformedError(f"is over the limit of {MAX_BYTES >> 20} MiB")
        fields = _flat_map(data)
        version = fields.get("format")
        if type(version) is int and version != FORMAT:
            raise MalformedError(f"has format {version}, which this release cannot read")
        if {name: type(value) for name, value in fields.items()} != _TYPES:
            raise MalformedError("lacks the fields of a kernel")
        if fields.pop("sha256") != _checksum(fields):
            raise MalformedError("fails its checksum")
        # The key becomes a file's name.
        if not KEY.fullmatch(fields["key"]):
            raise MalformedError("has a malformed key")
        return cls(*(fields[name] for name in cls._fields))


_TYPES = {"format": int, "sha256": bytes, **Entry.__annotations__}


def _checksum(fields: dict[str, Any]) -> bytes:
    return hashlib.sha256(canonical.pack(fields)).digest()


def _flat_map(data: bytes) -> dict[str, Any]:
    """Stops at the first sign of nesting, so no input takes longer than copying it does."""
    maps: list[dict[str, Any]] = []

    def only_one(found: dict[str, Any]) -> None:
        if maps:
            raise ValueError("a nested map")
        maps.append(found)

    try:
        limits = {"max_map_len": 16, "max_array_len": 0, "max_ext_len": 0, "max_str_len": _MAX_TEXT}
        msgpack.unpackb(data, object_hook=only_one, **limits)
        return maps[0]
    except (ValueError, TypeError, LookupError, OverflowError):
        raise MalformedError("is not a flat msgpack map") from None
