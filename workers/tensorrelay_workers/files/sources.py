"""Finds the stored array that a user means, from metadata alone. docs/data.md lists what may be given."""

import os
import re
import sys
from pathlib import PurePath
from typing import Any, cast

from tensorrelay_workers.files import hdf5, headers, locations, naming, parquet, vectors, zarr_arrays
from tensorrelay_workers.files.arrays import ArrayFile
from tensorrelay_workers.files.errors import through_library
from tensorrelay_workers.files.locations import Location
from tensorrelay_workers.files.stored import StoredArray, joined
from tensorrelay_workers.protocol.errors import UsageError

_FORMATS = "a .npy, .npz, .safetensors, HDF5, Parquet, .fvecs or .fbin file"
_HIDDEN = ("_", ".")
"""Spark, Dask and this package keep their own files under names that start so."""


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def find(source: Any, default: str | None = None) -> StoredArray | None:
    """None if the values are in this process. `default` names a dataset, if an HDF5 file has it."""
    if isinstance(source, StoredArray):
        return source
    if is_path(source):
        return at(source, default)
    if type(source).__module__.startswith("ray.data.") and hasattr(source, "to_arrow_refs"):
        return cast(StoredArray, _blocks().of_dataset(source))
    if not isinstance(source, list | tuple) or not source:
        return adopt(source)
    if _is_ref(source[0]):
        if not all(map(_is_ref, source)):
            raise UsageError("a list that starts with an ObjectRef must hold only ObjectRefs")
        return cast(StoredArray, _blocks().of_refs(source))
    if not is_path(source[0]):
        return None
    if not all(map(is_path, source)):
        raise UsageError("a list that starts with a path must hold only paths")
    parts = [at(path, default, is_part=len(source) > 1) for path in source]
    return joined(f"{parts[0].label} and {len(parts) - 1} more", parts)


def _is_ref(value: Any) -> bool:
    return "ray" in sys.modules and isinstance(value, sys.modules["ray"].ObjectRef)


def _blocks() -> Any:
    """It imports Ray, for which a command such as `tensorrelay --help` must not wait."""
    from tensorrelay_workers.files import blocks

    return blocks


def adopt(value: Any) -> StoredArray | None:
    """An open Zarr array or HDF5 dataset that the workers can open too."""
    package, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if (package, kind) not in (("zarr", "Array"), ("h5py", "Dataset")):
        return None
    with through_library(f"the {package} {kind}"):
        return zarr_arrays.adopt(value) if package == "zarr" else hdf5.adopt(value)


def at(source: str | os.PathLike[str], default: str | None = None, *, is_part: bool = False) -> StoredArray:
    """`source` is PATH or PATH:NAME, where PATH is a file, a folder or a glob."""
    label = os.fsdecode(source)
    with through_library(label):
        found, name = _split(label)
        if len(found) == 1:
            return _open(label, found[0], name, default, is_part)
        return _parts(label, found, name, default)


def archived(source: str | os.PathLike[str]) -> list[str] | None:
    """The names in a .npz file, or None if `source` is anything else."""
    label = os.fsdecode(source)
    with through_library(label):
        location = locations.of(label)
        if not location.exists() or location.is_folder():
            return None
        with location.file(label, is_part=True).open() as stream:
            return headers.archived(stream, label)


def _split(text: str) -> tuple[list[Location], str | None]:
    """PATH and NAME may both hold colons, so PATH is the longest start of `text` that names anything."""
    if "\0" in text:
        raise UsageError(f"{text!r}: a path cannot hold a null character")
    # The colons of an address's scheme and port separate no name.
    host = re.match(r".*?://[^/]*", text)
    ends = [colon.start() for colon in re.finditer(":", text) if not host or colon.start() >= host.end()]
    starts = [(text, None), *((text[:end], text[end + 1 :]) for end in reversed(ends))]
    for path, name in starts:
        if (location := locations.of(path)).exists():
            return [location], name
    patterns = [(path, name) for path, name in starts if re.search(r"[*?[]", path)]
    for path, name in patterns:
        if found := _matches(path):
            return found, name
    if patterns:
        raise UsageError(f"{text}: No such file, and none matches it as a pattern")
    return [locations.of(text)], None


def _matches(pattern: str) -> list[Location]:
    """Without markers such as _SUCCESS, and with each part once, where `**` also matches its folder."""
    is_hidden_wanted = os.path.basename(pattern.rstrip("/")).startswith(_HIDDEN)
    found = {
        path: each
        for each in locations.of(pattern).matches()
        if not (path := PurePath(each.text)).name.startswith(_HIDDEN) or is_hidden_wanted
    }
    return [each for path, each in found.items() if found.keys().isdisjoint(path.parents)]


def _natural(location: Location) -> tuple[list[Any], str]:
    pieces = re.split(r"([0-9]+)", location.text)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], location.text


def _parts(label: str, found: list[Location], name: str | None, default: str | None) -> StoredArray:
    return joined(
        label, [_open(each.text, each, name, default, True) for each in sorted(found, key=_natural)]
    )


def _open(
    label: str, location: Location, name: str | None, default: str | None, is_part: bool
) -> StoredArray:
    path = location.text
    with through_library(label):
        if location.is_folder():
            if any(location.child(marker).exists() for marker in zarr_arrays.MARKERS):
                return zarr_arrays.find(label, location, name)
            found = [location.child(each) for each in location.names() if not each.startswith(_HIDDEN)]
            if not found:
                raise UsageError(f"{label}: the folder holds no parts")
            return _parts(label, [*found], name, default)
        file = location.file(label, is_part=is_part)
        if not file.size:
            raise UsageError(f"{path}: the file is empty")
        with file.open() as stream:
            start, suffix = stream.read(9), os.path.splitext(path)[1].lower()
            if suffix in vectors.DTYPES:
                naming.require_none(name, path, f"a {suffix} file")
                return vectors.find(file, suffix, start)
            if start.startswith(hdf5.MAGIC):
                return hdf5.find(file, path, name, default)
            if start.startswith(parquet.MAGIC):
                return parquet.find(file, path, name)
            if (header := headers.read(stream, path, name, file.size)) is not None:
                return ArrayFile.of(file, header)
        # An HDF5 file may start with a block of its writer's own, as MATLAB's do.
        if suffix in (".h5", ".hdf5", ".mat"):
            return hdf5.find(file, path, name, default)
    raise UsageError(f"{path}: not {_FORMATS}")
