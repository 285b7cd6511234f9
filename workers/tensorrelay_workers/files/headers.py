"""The headers of .npy, .npz and .safetensors files."""

import dataclasses
import json
import math
import tokenize
import zipfile
from typing import IO, Any

import ml_dtypes
import numpy as np

from tensorrelay_workers.files import naming
from tensorrelay_workers.files.arrays import Header
from tensorrelay_workers.protocol.errors import UsageError

SAFETENSORS_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_LONGEST_HEADER = 100_000_000
"""In bytes, as the safetensors format has it."""


def read(stream: IO[bytes], path: str, name: str | None, size: int) -> Header | None:
    """None if the file, which is known by its content, is in none of the three formats."""
    stream.seek(0)
    magic = stream.read(9)
    stream.seek(0)
    if magic.startswith(np.lib.format.MAGIC_PREFIX):
        naming.require_none(name, path, "a .npy file")
        header = _npy_header(stream, size, path)
        stream.seek(header.offset + math.prod(header.shape) * header.dtype.itemsize)
        if stream.read(9).startswith(np.lib.format.MAGIC_PREFIX):
            raise UsageError(f"{path}: holds several arrays, one after another; save them as one")
        return header
    if magic.startswith(_ZIP):
        return _npz_header(stream, path, name)
    return _safetensors_header(stream, path, name, size) if magic[8:] == b"{" else None


def archived(stream: IO[bytes], path: str) -> list[str] | None:
    """The names in a .npz file, or None for a file of another kind."""
    if not stream.read(4).startswith(_ZIP):
        return None
    with zipfile.ZipFile(stream) as archive:
        return [*_entries(archive, path)]


def _entries(archive: zipfile.ZipFile, path: str) -> dict[str, zipfile.ZipInfo]:
    entries = {e.filename[:-4]: e for e in archive.infolist() if e.filename.endswith(".npy")}
    if not entries and archive.infolist():
        raise UsageError(f"{path}: a zip archive, but not a .npz file")
    return entries


def _npy_header(stream: IO[bytes], size: int, label: str) -> Header:
    npy = np.lib.format
    try:
        # Version 3 is version 2 with UTF-8 field names, which an array of numbers does not have.
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise UsageError(f"{label}: the header is truncated or damaged ({cause})") from error
    if dtype.hasobject:
        raise UsageError(f"{label}: holds pickled Python objects, which are never loaded. Save numbers")
    if dtype.kind == "V" and dtype.names is None:
        raise UsageError(
            f"{label}: holds untyped bytes, which is how NumPy saves bfloat16 and float8; "
            "use .safetensors for those"
        )
    if min(shape, default=0) < 0:
        raise UsageError(f"{label}: the header is damaged (its shape is {shape})")
    needed, there = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if there < needed:
        raise UsageError(
            f"{label}: truncated: {shape} of {dtype.name} takes {needed:,} bytes and has {there:,}"
        )
    return Header(shape, dtype, stream.tell(), fortran_order and len(shape) > 1)


def _npz_header(stream: IO[bytes], path: str, name: str | None) -> Header:
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = _entries(archive, path)
            name = naming.choose(entries, name, path)
            with archive.open(entries[name].filename) as member:
                header = _npy_header(member, entries[name].file_size, f"{path}:{name}")
    except RuntimeError as error:  # zipfile's word for a password or an unknown compression
        raise UsageError(f"{path}: cannot be read: {error}") from error
    return dataclasses.replace(header, member=entries[name].filename)


def _safetensors_header(stream: IO[bytes], path: str, name: str | None, size: int) -> Header:
    # The format's own library maps the file, which some mounts cannot, and gives no offsets.
    start = 8 + int.from_bytes(stream.read(8), "little")
    try:
        if start > min(size, _LONGEST_HEADER):
            raise ValueError("its header does not fit in it")
        entries = json.loads(stream.read(start - 8))
        entries.pop("__metadata__", None)
        end = start
        for low, high in sorted(entry["data_offsets"] for entry in entries.values()):
            if not (type(low) is type(high) is int and start + low == end and low <= high):
                raise ValueError("its arrays overlap or leave a gap")
            end = start + high
        if end != size:
            raise ValueError(f"its header gives {end:,} bytes, and it has {size:,}")
        name = naming.choose(sorted(entries), name, path)
        code, shape, (low, high) = (entries[name][key] for key in ("dtype", "shape", "data_offsets"))
        if code not in SAFETENSORS_DTYPES:
            raise UsageError(
                f"{path}:{name}: holds {code!r:.40}; it must be one of {', '.join(SAFETENSORS_DTYPES)}"
            )
        dtype = SAFETENSORS_DTYPES[code]
        is_shape = all(type(length) is int and length >= 0 for length in shape)
        if not is_shape or math.prod(shape) * dtype.itemsize != high - low:
            raise ValueError(f"the shape of {name!r} does not match its bytes")
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UsageError(f"{path}: the .safetensors file is truncated or damaged ({error})") from error
    return Header(tuple(shape), dtype, start + low)
