"""Finds the vectors that a user names, from the headers of .npy, .npz and .safetensors files alone."""

import difflib
import json
import math
import os
import stat
import tokenize
import zipfile
from collections.abc import Collection
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs._vectors import ArrayVectors, FileVectors, Vectors, reading, squared_lengths

Source = str | os.PathLike[str] | NDArray[Any]

_SAFETENSORS_FLOATS = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
_NAMES_SHOWN = 6


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    fortran_order: bool = False
    member: str | None = None


def open_corpus(source: Source | Vectors) -> Vectors:
    corpus = _open(source, "corpus")
    if corpus.rows == 0:
        raise tr.UsageError(f"{corpus.label}: the corpus has no rows")
    return corpus


def open_queries(source: Source | Vectors, corpus: Vectors) -> Vectors:
    """Reads the queries through once, so that a bad one is found before any work is done."""
    if isinstance(source, Vectors):
        return source
    queries = _open(source, "queries")
    if queries.dim != corpus.dim:
        hint = ". Are the queries transposed?" if queries.rows == corpus.dim else ""
        raise tr.UsageError(
            f"{queries.label} has vectors of {queries.dim} dimensions and {corpus.label} of {corpus.dim}; "
            f"they must agree{hint}"
        )
    for number, piece in enumerate(queries.pieces(0, queries.rows)):
        squared_lengths(piece, queries.label, number * queries.piece_rows)
    return queries


def _open(source: Source | Vectors, role: str) -> Vectors:
    if isinstance(source, Vectors):
        return source
    if not isinstance(source, str | os.PathLike):
        array = np.asarray(source)
        _check_floats(array.dtype, role)
        rows, dim = _matrix_shape(array.shape, role, role)
        return ArrayVectors(role, rows, dim, array.dtype, array.reshape(rows, dim))

    label = os.fspath(source)
    path, name = _split(label)
    with reading(label):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise tr.UsageError(f"{label}: is a folder, a pipe or a device, not a file")
        header = _header(path, name, status.st_size)
    rows, dim = _matrix_shape(header.shape, label, role)
    return FileVectors(
        label,
        rows,
        dim,
        header.dtype,
        path=os.path.realpath(path),
        member=header.member,
        offset=header.offset,
        fortran_order=header.fortran_order,
        size=status.st_size,
        modified_ns=status.st_mtime_ns,
    )


def _split(text: str) -> tuple[str, str | None]:
    """FILE and NAME may both hold colons, so FILE is the longest start of `text` that exists."""
    path = text
    while not os.path.exists(path):
        path, colon, _ = path.rpartition(":")
        if not colon:
            return text, None
    return path, text[len(path) + 1 :] if path != text else None


def _header(path: str, name: str | None, size: int) -> _Header:
    with open(path, "rb") as stream:
        magic = stream.read(9)
        stream.seek(0)
        if magic.startswith(np.lib.format.MAGIC_PREFIX):
            if name is not None:
                raise tr.UsageError(f"{path}: a .npy file holds one unnamed array; leave out ':{name}'")
            header = _npy_header(stream, size, path)
            stream.seek(header.offset + math.prod(header.shape) * header.dtype.itemsize)
            if stream.read(9).startswith(np.lib.format.MAGIC_PREFIX):
                raise tr.UsageError(f"{path}: holds several arrays, one after another; save them as one")
            return header
        if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return _npz_header(stream, path, name)
        if magic[8:] == b"{":
            return _safetensors_header(stream, path, name)
    raise tr.UsageError(
        f"{path}: " + ("not a .npy, .npz or .safetensors file" if size else "the file is empty")
    )


def _npy_header(stream: IO[bytes], size: int, label: str) -> _Header:
    npy = np.lib.format
    try:
        # Version 3 is version 2 with UTF-8 field names, which an array of floats does not have.
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise tr.UsageError(f"{label}: the header is truncated or damaged ({cause})") from error
    _check_floats(dtype, label)
    needed, there = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if there < needed:
        raise tr.UsageError(
            f"{label}: truncated: {shape} of {dtype.name} takes {needed:,} bytes and has {there:,}"
        )
    return _Header(shape, dtype, stream.tell(), fortran_order and len(shape) > 1)


def _npz_header(stream: IO[bytes], path: str, name: str | None) -> _Header:
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = {e.filename[:-4]: e for e in archive.infolist() if e.filename.endswith(".npy")}
            if not entries and archive.infolist():
                raise tr.UsageError(f"{path}: a zip archive, but not a .npz file")
            name = _choose(entries, name, path)
            with archive.open(entries[name].filename) as member:
                header = _npy_header(member, entries[name].file_size, f"{path}:{name}")
    except RuntimeError as error:  # zipfile's word for a password or an unknown compression
        raise tr.UsageError(f"{path}: cannot be read: {error}") from error
    return header._replace(member=entries[name].filename)


def _safetensors_header(stream: IO[bytes], path: str, name: str | None) -> _Header:
    # The library checks the header against the file, but gives NumPy neither offsets nor 8-bit floats.
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise tr.UsageError(f"{path}: the .safetensors file is truncated or damaged ({error})") from error
    name = _choose(names, name, path)
    length = int.from_bytes(stream.read(8), "little")
    entry = json.loads(stream.read(length))[name]
    if entry["dtype"] not in _SAFETENSORS_FLOATS:
        floats = ", ".join(_SAFETENSORS_FLOATS)
        raise tr.UsageError(f"{path}:{name}: holds {entry['dtype']}; vectors must be floats ({floats})")
    offset = 8 + length + entry["data_offsets"][0]
    return _Header(tuple(entry["shape"]), _SAFETENSORS_FLOATS[entry["dtype"]], offset)


def _choose(names: Collection[str], name: str | None, path: str) -> str:
    if not names:
        raise tr.UsageError(f"{path}: holds no arrays")
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is not None and name in names:
        return name
    listed = ", ".join(list(names)[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN} more"
    if name is None:
        raise tr.UsageError(f"{path}: holds {len(names)} arrays; pick one as {path}:NAME from {listed}")
    close = difflib.get_close_matches(name, names, n=1)
    remedy = f"Did you mean {close[0]!r}?" if close else f"It holds {listed}"
    raise tr.UsageError(f"{path}: has no array named {name!r}. {remedy}")


def _check_floats(dtype: np.dtype[Any], label: str) -> None:
    if "float" in dtype.name:
        return
    if dtype.hasobject:
        found = "pickled Python objects, which are never loaded"
    elif dtype.kind == "V" and dtype.names is None:
        found = "untyped bytes, which is how NumPy saves bfloat16 and float8 (use .safetensors for those)"
    else:
        found = str(dtype)
    raise tr.UsageError(f"{label}: holds {found}; vectors must be floats, as from .astype('float32')")


def _matrix_shape(shape: tuple[int, ...], label: str, role: str) -> tuple[int, int]:
    matrix = (1, *shape) if len(shape) == 1 and role == "queries" else shape
    if len(matrix) != 2 or matrix[0] < 0 or matrix[1] < 1:
        wanted = "(rows, dimensions)" + (" or (dimensions,)" if role == "queries" else "")
        raise tr.UsageError(
            f"{label}: has shape {shape}; the {role} must be {wanted}, with 1 dimension or more"
        )
    return matrix[0], matrix[1]
