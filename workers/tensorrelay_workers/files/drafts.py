"""A .npy file or a Zarr array that the workers write under a hidden name, and the driver then renames."""

import math
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorrelay_workers.files import manifest, tensors
from tensorrelay_workers.files.errors import library, writing
from tensorrelay_workers.files.tensors import Tensor
from tensorrelay_workers.files.zarr_arrays import MARKERS
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, resized, row_major
from tensorrelay_workers.protocol.payload import bytes_of

_DRAFT = re.compile(r"\.(.*)\.tensorrelay-([0-9a-f]{32})(\.old)?")


@dataclass(frozen=True)
class Draft(ABC):
    target: str
    save_id: str
    dtype: str
    shape: Shape

    @property
    def path(self) -> str:
        folder, name = os.path.split(self.target)
        return os.path.join(folder, f".{_short(name)}.tensorrelay-{self.save_id}")

    @abstractmethod
    def create(self) -> None:
        """On the driver, so that a node that does not share the folder fails to find the draft."""

    @abstractmethod
    def write(self, corner: Shape, tensor: Tensor) -> None: ...

    @abstractmethod
    def _rename(self) -> None: ...

    def write_span(self, corner: Shape, axis: int, start: int, stop: int, tensor: Tensor) -> None:
        """Of a part that starts at `corner`, only what lies from `start` to `stop` of the whole's axis."""
        shape = resized(tensor.layout.shape, axis, stop - start)
        within = resized((0,) * len(shape), axis, start - corner[axis])
        self.write(resized(corner, axis, start), tensor.box(within, shape))

    def commit(self, under_way: Callable[[], Collection[str]]) -> None:
        """Also removes the drafts of this name that a kill has left."""
        folder, name = os.path.split(self.target)
        try:
            self._rename()
        except Exception:
            self.discard()
            raise
        manifest.sync_folder(folder)
        with suppress(OSError):
            for each in os.listdir(folder):
                found = _DRAFT.fullmatch(each)
                if (
                    found
                    and found[1] == _short(name)
                    and (found[2] == self.save_id or found[2] not in under_way())
                ):
                    # It may be another executor's, which must not be able to commit a half-removed draft.
                    doomed = os.path.join(folder, f"{each.removesuffix('.old')}.old")
                    with suppress(OSError):
                        os.rename(os.path.join(folder, each), doomed)
                    _remove(doomed)

    def discard(self) -> None:
        _remove(self.path)


def _short(name: str) -> str:
    """Leaves room for the rest of a draft's name."""
    return os.fsdecode(os.fsencode(name)[:200])


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


@dataclass(frozen=True)
class NpyDraft(Draft):
    def create(self) -> None:
        if os.path.exists(self.target) and not os.path.isfile(self.target):
            raise UsageError(f"{self.target} is a folder, a pipe or a device, not a file")
        dtype = DTYPES[self.dtype]
        with writing(self.target), open(self.path, "xb") as stream:
            header = {"descr": dtype.str, "fortran_order": False, "shape": self.shape}
            np.lib.format.write_array_header_1_0(stream, header)
            stream.truncate(stream.tell() + math.prod(self.shape) * dtype.itemsize)

    def write(self, corner: Shape, tensor: Tensor) -> None:
        strides, itemsize = row_major(self.shape), tensor.layout.itemsize
        with writing(self.target), open(self.path, "r+b") as stream:
            offset = stream.seek(0, os.SEEK_END) - math.prod(self.shape) * itemsize
            for start, chunk in tensor.chunks():
                values = chunk.values()
                cut = max(
                    (at for at, extent in enumerate(values.shape) if extent < self.shape[at]), default=0
                )
                first = sum(map(int.__mul__, map(int.__add__, corner, start), strides))
                for index in np.ndindex(values.shape[:cut]):
                    stream.seek(offset + itemsize * (first + sum(map(int.__mul__, index, strides))))
                    stream.write(bytes_of(values[*index, ...]).data)
            stream.flush()
            os.fsync(stream.fileno())

    def _rename(self) -> None:
        with suppress(OSError):  # As when the old file is written over in place.
            shutil.copymode(self.target, self.path)
        os.replace(self.path, self.target)


@dataclass(frozen=True)
class ZarrDraft(Draft):
    chunks: Shape

    def create(self) -> None:
        zarr = library("zarr", "zarr", self.target)
        with writing(self.target):
            self._require_replaceable()
            os.mkdir(self.path)
            # Zarr would take a string with `::` in it for a chain of addresses.
            zarr.create_array(Path(self.path), shape=self.shape, dtype=DTYPES[self.dtype], chunks=self.chunks)
            _sync_file(os.path.join(self.path, MARKERS[0]))

    def write(self, corner: Shape, tensor: Tensor) -> None:
        """The part must be whole chunks, as a chunk is one file."""
        zarr = library("zarr", "zarr", self.target)
        # Without this a chunk of -0.0 could be left out, as being all the fill value.
        with writing(self.target), zarr.config.set({"array.write_empty_chunks": True}):
            os.stat(self.path)
            array, folders = zarr.open_array(Path(self.path), mode="r+"), {self.path}
            for start, chunk in tensor.tiles(corner, self.chunks):
                array[tensors.key(start, chunk.layout.shape)] = chunk.values()
                name = array.metadata.encode_chunk_key(tuple(map(int.__floordiv__, start, self.chunks)))
                _sync_file(os.path.join(self.path, name))
                while name := os.path.dirname(name):
                    folders.add(os.path.join(self.path, name))
            for folder in folders:
                manifest.sync_folder(folder)

    def _require_replaceable(self) -> None:
        if not os.path.exists(self.target) or (os.path.isdir(self.target) and not os.listdir(self.target)):
            return
        try:
            library("zarr", "zarr", self.target).open_array(Path(self.target), mode="r")
        except (OSError, ValueError, KeyError, TypeError):
            raise UsageError(f"{self.target} exists and is not a Zarr array, so it is not replaced") from None

    def _rename(self) -> None:
        self._require_replaceable()
        # If another executor's write has removed the draft, zarr has made its folder again for later chunks.
        os.stat(os.path.join(self.path, MARKERS[0]))
        # No folder can be renamed over another, so for a moment the array is absent.
        with suppress(FileNotFoundError):
            os.rename(self.target, f"{self.path}.old")
        try:
            os.rename(self.path, self.target)
        except OSError:
            with suppress(OSError):
                os.rename(f"{self.path}.old", self.target)
            raise


def _sync_file(path: str) -> None:
    with open(path, "rb") as stream:
        os.fsync(stream.fileno())


def chunks_for(shape: Shape, itemsize: int, axis: int | None, workers: int) -> Shape:
    """Thin along the split axis, so that the chunks which two workers share are few and small."""
    order = sorted(range(len(shape)), key=lambda at: at != axis)
    room = [max(1, shape[at] // workers if at == axis else shape[at]) for at in order]
    chunk = tensors.grown((1,) * len(shape), (*room,), tensors.CHUNK_BYTES // itemsize)
    return tuple(chunk[order.index(at)] for at in range(len(shape)))
