"""Many entries in one file, which users keep. docs/cache.md gives the format; it never changes in place."""

import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from tensorrelay_workers.cache.entry import MAX_BYTES, Entry, MalformedError
from tensorrelay_workers.protocol.errors import UsageError

MAGIC = b"TRBUNDLE"
VERSION = 1

_HEADER = struct.Struct("<8sII")
_LENGTH = struct.Struct("<I")


def write(file: BinaryIO, entries: Iterable[Entry]) -> int:
    """Gives how many there were. `file` is new and can seek."""
    file.seek(_HEADER.size)
    count = 0
    for entry in entries:
        data = entry.encode()
        file.write(_LENGTH.pack(len(data)) + data)
        count += 1
    file.seek(0)
    file.write(_HEADER.pack(MAGIC, VERSION, count))
    return count


def read(file: BinaryIO, label: str) -> Iterator[Entry]:
    """Holds one entry at a time, and raises UsageError at the first thing that is wrong."""

    def take(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise UsageError(f"{label}: is cut short; copy or export it again")
        return data

    if file.read(len(MAGIC)) != MAGIC:
        raise UsageError(f"{label}: is not a bundle; `tensorrelay cache export` makes one")
    _, version, count = _HEADER.unpack(MAGIC + take(_HEADER.size - len(MAGIC)))
    if version != VERSION:
        raise UsageError(
            f"{label}: is a version {version} bundle, and this release reads version {VERSION}; "
            "upgrade Tensorrelay"
        )
    for number in range(1, count + 1):
        (size,) = _LENGTH.unpack(take(_LENGTH.size))
        try:
            if size > MAX_BYTES:
                raise MalformedError(f"is over the limit of {MAX_BYTES >> 20} MiB")
            yield Entry.decode(take(size))
        except MalformedError as error:
            raise UsageError(f"{label}: entry {number} {error}; copy or export it again") from None
    if file.read(1):
        raise UsageError(f"{label}: goes on after its last entry; copy or export it again")
