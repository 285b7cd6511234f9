"""Zarr arrays, read through the zarr package."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from tensorrelay_workers.files import naming
from tensorrelay_workers.files.errors import library, through_library
from tensorrelay_workers.files.locations import Local, Location, Remote
from tensorrelay_workers.files.stored import Chunked, Read
from tensorrelay_workers.protocol.errors import UsageError

MARKERS = ("zarr.json", ".zarray", ".zgroup")
"""A folder with one of these is an array or a group."""


@dataclass(frozen=True, eq=False)
class ZarrArray(Chunked):
    pickled_store: bytes
    path: str
    """Within the store."""

    @contextmanager
    def reader(self) -> Iterator[Read]:
        zarr = library("zarr", "zarr", self.label)
        # A missing chunk reads as the fill value, so only the metadata can show that this node lacks the
        # array.
        self.check_unchanged()
        with through_library(self.label):
            array = zarr.open_array(pickle.loads(self.pickled_store), path=self.path, mode="r")
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise UsageError(f"{self.label}: the array has changed since it was opened")
        buffer = library("zarr.buffer.cpu", "zarr", self.label).NDBuffer

        def read(box: tuple[slice, ...], out: NDArray[Any]) -> None:
            with through_library(self.label):
                array.get_basic_selection(box, out=buffer.from_numpy_array(out))

        yield read
        self.check_unchanged()

    @property
    def paths(self) -> list[str]:
        return [os.path.dirname(path) for path in super().paths]


def find(label: str, folder: Location, name: str | None) -> ZarrArray:
    zarr = library("zarr", "zarr", label)
    if isinstance(folder, Local):
        store = zarr.storage.LocalStore(os.path.realpath(folder.text), read_only=True)
    else:
        store = _remote_store(zarr, folder)
    node = zarr.open(store, mode="r")
    if isinstance(node, zarr.Array):
        naming.require_none(name, folder.text, "a Zarr array")
    elif name is not None and isinstance(member := node.get(name), zarr.Array):
        node = member
    else:
        names = sorted(path for path, each in node.members(max_depth=None) if isinstance(each, zarr.Array))
        node = node[naming.choose(names, name, folder.text)]
    return _described(label, node)


def _remote_store(zarr: Any, folder: Remote) -> Any:
    if (system := folder.system).async_impl:
        return zarr.storage.FsspecStore.from_url(folder.text, read_only=True)
    wrapper = library("fsspec.implementations.asyn_wrapper", "remote", folder.text).AsyncFileSystemWrapper
    return zarr.storage.FsspecStore(wrapper(system, asynchronous=True), read_only=True, path=folder.path)


def adopt(array: Any) -> ZarrArray | None:
    """An open array, unless its store is one that only this process can read, such as its memory."""
    storage, store = library("zarr.storage", "zarr", "a Zarr array"), array.store
    if isinstance(store, storage.LocalStore):
        found = find(str(store.root / array.path), Local(str(store.root / array.path)), None)
    elif isinstance(store, storage.FsspecStore) and "memory" not in str(store.fs.protocol):
        found = _described(str(array.store_path), array)
    else:
        return None
    return replace(found, is_writable=not store.read_only)


def _described(label: str, array: Any) -> ZarrArray:
    files = []
    if (root := getattr(array.store, "root", None)) is not None:
        marker = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
        files.append(Local(str(root / array.path / marker)).file(label))
    chunks = tuple(max(1, length) for length in array.chunks)
    store = pickle.dumps(array.store.with_read_only(True))
    return ZarrArray(label, array.shape, array.dtype, (*files,), chunks, store, array.path)
