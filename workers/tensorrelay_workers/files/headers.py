"""Finds the array that a user names, from the header of a .npy, .npz or .safetensors file alone."""

import dataclasses
import difflib
import json
import math
import os
import socket
import stat
import tokenize
import zipfile
from collections.abc import Collection
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors

from tensorrelay_workers.files.arrays import ArrayFile, Header, fingerprint, reading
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
_NAMES_SHOWN = 6


def find(source: str | os.PathLike[str]) -> ArrayFile:
    """`source` is FILE or FILE:NAME. A file is known by its content, not its suffix."""
    label = os.fsdecode(source)
    if "\0" in label:
        raise UsageError(f"{label!r}: a path cannot hold a null character")
    with reading(label):
        path, name = _split(os.path.expanduser(label))
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{label}: is a folder, a pipe or a device, not a file")
        header = _header(path, name, status.st_size)
        sampled = fingerprint(path, status.st_size)
    path = os.path.realpath(path)
    return ArrayFile(label, path, header, status.st_size, status.st_mtime_ns, socket.gethostname(), sampled)


def _split(text: str) -> tuple[str, str | None]:
    """FILE and NAME may both hold colons, so FILE is the longest start of `text` that exists."""
    path = text
    while not os.path.exists(path):
        path, colon, _ = path.rpartition(":")
        if not colon:
            return text, None
    return path, text[len(path) + 1 :] if path != text else None


def _header(path: str, name: str | None, size: int) -> Header:
    with open(path, "rb") as stream:
        magic = stream.read(9)
        stream.seek(0)
        if magic.startswith(np.lib.format.MAGIC_PREFIX):
            if name is not None:
                raise UsageError(f"{path}: a .npy file holds one unnamed array; leave out ':{name}'")
            header = _npy_header(stream, size, path)
            stream.seek(header.offset + math.prod(header.shape) * header.dtype.itemsize)
            if stream.read(9).startswith(np.lib.format.MAGIC_PREFIX):
                raise UsageError(f"{path}: holds several arrays, one after another; save them as one")
            return header
        if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _npz_header(stream, path, name)
        if magic[8:] == b"{":
            return _safetensors_header(stream, path, name)
    raise UsageError(f"{path}: " + ("not a .npy, .npz or .safetensors file" if size else "the file is empty"))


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
    return Header(shape, dtype, dtype.name, stream.tell(), fortran_order and len(shape) > 1)


def _npz_header(stream: IO[bytes], path: str, name: str | None) -> Header:
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = {e.filename[:-4]: e for e in archive.infolist() if e.filename.endswith(".npy")}
            if not entries and archive.infolist():
                raise UsageError(f"{path}: a zip archive, but not a .npz file")
            name = _choose(entries, name, path)
            with archive.open(entries[name].filename) as member:
                header = _npy_header(member, entries[name].file_size, f"{path}:{name}")
    except RuntimeError as error:  # zipfile's word for a password or an unknown compression
        raise UsageError(f"{path}: cannot be read: {error}") from error
    return dataclasses.replace(header, member=entries[name].filename)


def _safetensors_header(stream: IO[bytes], path: str, name: str | None) -> Header:
    # The library checks the header against the file, but gives NumPy neither offsets nor 8-bit floats.
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path}: the .safetensors file is truncated or damaged ({error})") from error
    name = _choose(names, name, path)
    length = int.from_bytes(stream.read(8), "little")
    entry = json.loads(stream.read(length))[name]
    if (code := entry["dtype"]) not in SAFETENSORS_DTYPES:
        raise UsageError(f"{path}:{name}: holds {code}; it must be one of {', '.join(SAFETENSORS_DTYPES)}")
    return Header(
        tuple(entry["shape"]), SAFETENSORS_DTYPES[code], code, 8 + length + entry["data_offsets"][0]
    )


def _choose(names: Collection[str], name: str | None, path: str) -> str:
    if not names:
        raise UsageError(f"{path}: holds no arrays")
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is not None and name in names:
        return name
    listed = ", ".join(list(names)[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN} more"
    if name is None:
        raise UsageError(f"{path}: holds {len(names)} arrays; pick one as {path}:NAME from {listed}")
    close = difflib.get_close_matches(name, names, n=1)
    remedy = f"Did you mean {close[0]!r}?" if close else f"It holds {listed}"
    raise UsageError(f"{path}: has no array named {name!r}. {remedy}")
