"""HDF5 datasets, read through h5py."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from tensorrelay_workers.files import naming
from tensorrelay_workers.files.errors import library, through_library
from tensorrelay_workers.files.locations import File, Local, LocalFile, unchanged
from tensorrelay_workers.files.stored import Chunked, Read
from tensorrelay_workers.protocol.errors import UsageError

MAGIC = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True, eq=False)
class Dataset(Chunked):
    name: str

    @contextmanager
    def reader(self) -> Iterator[Read]:
        with unchanged(self.files[0]), _opened(self.files[0]) as root:
            dataset = root[self.name]

            def read(box: tuple[slice, ...], out: NDArray[Any]) -> None:
                with through_library(self.label):
                    if out.dtype == dataset.dtype:
                        dataset.read_direct(out, box)
                    else:
                        out[...] = dataset[box]

            yield read


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    h5py = library("h5py", "hdf5", file.label)
    with ExitStack() as stack:
        with through_library(file.label):
            if not isinstance(file, LocalFile):
                root = h5py.File(stack.enter_context(file.open()))
            else:
                try:
                    # The driver may hold the file's lock, and some mounts have none.
                    root = h5py.File(file.path, locking=False)
                except OSError:
                    # A file that this process has open already must be opened in the same way again.
                    root = h5py.File(file.path)
        yield stack.enter_context(root)


def find(file: File, path: str, name: str | None, default: str | None) -> Dataset:
    dataset_type, names = library("h5py", "hdf5", file.label).Dataset, list[str]()
    with _opened(file) as root:
        if name is None and default is not None and default in root:
            name = default
        if not (name and isinstance(root.get(name), dataset_type)):
            root.visititems(lambda at, node: names.append(at) if isinstance(node, dataset_type) else None)
            name = naming.choose(names, name, path)
        return _described(file, name, root[name])


def adopt(dataset: Any) -> Dataset | None:
    """An open dataset, unless only this process can read it, as in a file in its memory."""
    if not dataset:
        raise UsageError("the HDF5 dataset's file is closed")
    root = dataset.file
    if root.driver != "sec2" or dataset.name is None or not os.path.isfile(root.filename):
        return None
    if is_writable := root.mode != "r":
        root.flush()
    file = Local(root.filename).file(f"{root.filename}:{dataset.name}")
    return replace(_described(file, dataset.name, dataset), is_writable=is_writable)


def _described(file: File, name: str, dataset: Any) -> Dataset:
    if dataset.shape is None:
        raise UsageError(f"{file.label}: the dataset {name} has no shape and no values")
    chunks = dataset.chunks or (1,) * dataset.ndim
    return Dataset(file.label, dataset.shape, dataset.dtype, (file,), chunks, name)
