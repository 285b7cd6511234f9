"""A checkpoint's shards: safetensors files of one tensor each, written and checked a block at a time."""

import io
import itertools
import json
import os
import zlib
from typing import Any

from tensorrelay_workers.files.arrays import Header, Stream
from tensorrelay_workers.files.errors import reading, write_error
from tensorrelay_workers.files.headers import SAFETENSORS_DTYPES
from tensorrelay_workers.files.manifest import Entry, Shard
from tensorrelay_workers.files.tensors import Tensor
from tensorrelay_workers.protocol.dtypes import DTYPES, DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, resized

BLOCK_BYTES = 4 << 20
_CODES = {dtype.name: code for code, dtype in SAFETENSORS_DTYPES.items()}
_LONGEST_KEY = 1000


def _stored(dtype: str, shape: Shape) -> tuple[str, Shape]:
    """The header's dtype and shape. A complex tensor is floats with a last axis of 2, for any reader."""
    named = DType.named(dtype)
    return _CODES[named.real], (*shape, 2) if named.is_complex else shape


def write(folder: str, file: str, name: str, tensor: Tensor) -> Shard:
    try:
        return _write(folder, file, name, tensor)
    except OSError as error:
        raise UsageError(write_error(folder, error)) from error


def _write(folder: str, file: str, name: str, tensor: Tensor) -> Shard:
    layout = tensor.layout
    key = name if name.isprintable() and len(name) <= _LONGEST_KEY and name != "__metadata__" else "tensor"
    code, shape = _stored(layout.dtype, layout.shape)
    described = {"dtype": code, "shape": shape, "data_offsets": (0, layout.nbytes)}
    header = json.dumps({key: described}).encode()
    header += b" " * (-len(header) % 8)
    size, sums = 0, []
    with open(os.path.join(folder, file), "xb") as stream:
        piece: Any
        for piece in itertools.chain([len(header).to_bytes(8, "little"), header], tensor.bytes()):
            stream.write(rest := memoryview(piece))
            while rest:
                if not size % BLOCK_BYTES:
                    sums.append(0)
                part = rest[: BLOCK_BYTES - size % BLOCK_BYTES]
                sums[-1] = zlib.crc32(part, sums[-1])
                size, rest = size + len(part), rest[len(part) :]
        stream.flush()
        os.fsync(stream.fileno())
    return Shard(file, layout.shape, size, BLOCK_BYTES, tuple(sums))


def read(folder: str, entry: Entry, corner: Shape, tensor: Tensor) -> None:
    """Fills a tensor with the part of a saved one that starts at `corner`."""
    if entry.form.placement != "split":
        _read(folder, entry, entry.shards[0], corner, tensor)
        return
    axis, shape = entry.form.axis, tensor.layout.shape
    first, last, stop = corner[axis], corner[axis] + shape[axis], 0

    def at(position: int) -> Shape:
        return (*corner[:axis], position, *corner[axis + 1 :])

    for shard in entry.shards:
        start, stop = stop, stop + shard.shape[axis]
        low, high = max(first, start), min(last, stop)
        # An empty shard is nobody's part, so the first worker checks it.
        if low < high or (start == stop and first == 0):
            part = tensor.box(at(low - first), resized(shape, axis, max(high - low, 0)))
            _read(folder, entry, shard, at(low - start), part)


def _read(folder: str, entry: Entry, shard: Shard, corner: Shape, tensor: Tensor) -> None:
    label, dtype = entry.label(folder, shard), entry.form.dtype
    with reading(label), open(os.path.join(folder, shard.file), "rb") as file:
        stream = _Checked(file, shard, label)
        length = int.from_bytes(stream.read(8), "little")
        header = stream.read(min(length, shard.size))
        try:
            (stored,) = json.loads(header).values()
            agrees = (stored["dtype"], tuple(stored["shape"])) == _stored(dtype, shard.shape)
        except (ValueError, TypeError, KeyError, AttributeError):
            agrees = False
        if not agrees:
            raise UsageError(f"{label}: does not hold the {dtype} {shard.shape} that the manifest gives")
        Header(shard.shape, DTYPES[dtype], 8 + length).fill(stream, corner, tensor)


class _Checked(io.BufferedIOBase):
    """Gives no byte before its block has passed its checksum."""

    def __init__(self, file: Stream, shard: Shard, label: str) -> None:
        self._file = file
        self._shard = shard
        self._label = label
        self._position = 0
        self._number = -1
        self._block = memoryview(b"")

    def seek(self, position: int, _: int = 0, /) -> int:
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        data = bytearray(size or 0)
        return bytes(data[: self.readinto(data)])

    def readinto(self, buffer: Any, /) -> int:
        out, done = memoryview(buffer), 0
        while done < len(out) and self._position < self._shard.size:
            number, within = divmod(self._position, self._shard.block_size)
            if number != self._number:
                self._fetch(number)
            part = self._block[within : within + len(out) - done]
            out[done : done + len(part)] = part
            done, self._position = done + len(part), self._position + len(part)
        return done

    def _fetch(self, number: int) -> None:
        start = self._file.seek(number * self._shard.block_size)
        size = min(self._shard.block_size, self._shard.size - start)
        self._number, self._block = number, memoryview(self._file.read(size))
        if len(self._block) < size or zlib.crc32(self._block) != self._shard.crc32[number]:
            raise UsageError(
                f"{self._label}: truncated or altered: the block at byte {start:,} fails its checksum"
            )
