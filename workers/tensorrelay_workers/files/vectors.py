"""The files of nearest-neighbour benchmarks, which only their suffixes tell apart."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.files import tensors
from tensorrelay_workers.files.arrays import ArrayFile, Header
from tensorrelay_workers.files.errors import reading
from tensorrelay_workers.files.locations import File, unchanged
from tensorrelay_workers.files.stored import StoredArray
from tensorrelay_workers.protocol.errors import UsageError

DTYPES = {
    ".fvecs": "<f4",
    ".ivecs": "<i4",
    ".bvecs": "u1",
    ".fbin": "<f4",
    ".ibin": "<i4",
    ".u8bin": "u1",
    ".i8bin": "i1",
}


@dataclass(frozen=True, eq=False)
class Prefixed(StoredArray):
    """Each row follows its length, which is an int32."""

    def rows(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        width = self.shape[1]
        record = np.dtype([("length", "<i4"), ("values", self.dtype, (width,))])
        header = Header(self.shape[:1], record, 0)
        with unchanged(self.files[0]), reading(self.label), self.files[0].open() as stream:
            for first, count in tensors.spans(start, stop - start, self.rows_in(tensors.CHUNK_BYTES)):
                header.read(stream, (first,), rows := np.empty(count, record))
                if (wrong := rows["length"] != width).any():
                    row = first + int(wrong.argmax())
                    raise UsageError(f"{self.label}: row {row} is damaged, or does not have {width} values")
                yield rows["values"]


def find(file: File, suffix: str, start: bytes) -> StoredArray:
    """`start` is the file's first bytes."""
    dtype = np.dtype(DTYPES[suffix])
    first, second = struct.unpack("<II", start[:8].ljust(8, b"\0"))
    if suffix.endswith("vecs"):
        rows, rest = divmod(file.size, 4 + first * dtype.itemsize)
        if rest or not first:
            raise UsageError(
                f"{file.label}: truncated or damaged: "
                f"{file.size:,} bytes are not whole rows of {first:,} {dtype.name}"
            )
        return Prefixed(file.label, (rows, first), dtype, (file,))
    if file.size != (size := 8 + first * second * dtype.itemsize):
        raise UsageError(
            f"{file.label}: truncated or damaged: its header gives {(first, second)} of {dtype.name}, "
            f"which takes {size:,} bytes, and it has {file.size:,}"
        )
    return ArrayFile.of(file, Header((first, second), dtype, 8))
