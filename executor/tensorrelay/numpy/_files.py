"""Files and text. In `load` and `save` each worker reads or writes its own part; the others download."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from tensorrelay._api import conversion
from tensorrelay._api.devices import Device
from tensorrelay._ir.site import here
from tensorrelay._ops import files, placing, writing
from tensorrelay._ops.checkpoint_order import finish_uses, finish_writes
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.stream import Stream
from tensorrelay.numpy._base import asarray, stream_of
from tensorrelay.numpy._host import downloaded, is_labels
from tensorrelay_workers.files import sources
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "array2string", "array_repr", "array_str", "load", "save", "savetxt", "savez", "savez_compressed",
]  # fmt: skip


class NpzFile(Mapping[str, Any]):
    """The arrays of a .npz file by name. As in NumPy, each is read whenever it is asked for."""

    def __init__(self, stream: Stream, path: str, names: list[str]) -> None:
        self.files = names
        self._stream = stream
        self._path = path if "://" in path else os.path.abspath(os.path.expanduser(path))

    def __getitem__(self, name: str) -> Any:
        if name not in self.files:
            raise KeyError(f"{name} is not an array of {self._path}")
        by_numpy = None if "://" in self._path else partial(_member, self._path, name)
        return _loaded(self._stream, f"{self._path}:{name}", by_numpy)

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return f"NpzFile {self._path!r} with keys: {', '.join(self.files)}"

    def close(self) -> None:
        """The file is open only while an array is read, so there is nothing to release."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _member(path: str, name: str) -> Any:
    with np.load(path) as archive:
        return archive[name]


def load(file: Any, mmap_mode: Any = None, allow_pickle: bool = False) -> Any:
    """Takes whatever `Executor.shard` reads in parts. A .npz gives a mapping by name.

    It blocks, since a program may change or remove the file on its next line.
    """
    if mmap_mode not in (None, "r", "c"):
        raise UsageError(f"load: a tensor is a copy, so mmap_mode={mmap_mode!r} would not write. Use np.save")
    stream = stream_of()
    if hasattr(file, "read"):
        held = np.load(file)
        if isinstance(held, np.ndarray):
            return _uploaded(held)
        return {name: _uploaded(values) for name, values in held.items()}
    if sources.is_path(file):
        finish_writes(stream.client, [file])
        with files.prefixed("load"):
            names = sources.archived(file)
        if names is not None:
            return NpzFile(stream, os.fsdecode(file), names)
    is_npy = sources.is_path(file) and os.fsdecode(file).endswith(".npy") and os.path.isfile(file)
    return _loaded(stream, file, partial(np.load, file) if is_npy else None)


def _uploaded(values: Any) -> Any:
    return values if is_labels(values) else asarray(values)


def _loaded(stream: Stream, source: Any, by_numpy: Callable[[], Any] | None) -> Any:
    """`by_numpy` reads it in this process, which is where text and dates stay."""
    if (stored := files.find(stream, "load", source)) is not None:
        if by_numpy and is_labels(stored):
            return by_numpy()
        conversion.warn_of_blocking(stream, "np.load()", "ex.shard()", 4)
        return placing.loaded(stream, here("load"), stored, waits=True)
    if not (hasattr(source, "shape") or hasattr(source, "__dlpack__")):
        raise UsageError(f"load: expected a path, a list of them or a stored array, got {source!r:.80}")
    return asarray(source, device=Device(stream))


def save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    """It blocks until the file is there. A name that ends in .zarr gives a Zarr array."""
    is_zarr = sources.is_path(file) and os.fsdecode(file).rstrip("/").endswith(".zarr")
    if not (is_zarr or (sources.is_path(file) and isinstance(arr, Tensor))):
        values = np.asanyarray(arr)
        if sources.is_path(file):
            finish_uses(f"{os.fsdecode(file).removesuffix('.npy')}.npy")
        np.save(file, values, allow_pickle)
        return
    x, path = asarray(arr), os.fsdecode(file)
    conversion.warn_of_blocking(x._stream, "np.save()", "ex.write()", 3)
    writing.write(
        x._stream, here("save"), path if is_zarr or path.endswith(".npy") else f"{path}.npy", x, ()
    ).result()


def _downloading(function: Any, suffix: str | None = None) -> Callable[..., Any]:
    """One with a suffix writes the file that is its first argument, and adds that to the name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        file: Any = args[0] if args else kwargs.get("file", kwargs.get("fname"))
        if suffix is not None and sources.is_path(file):
            finish_uses(os.fsdecode(file).removesuffix(suffix) + suffix)
        return function(*map(downloaded, args), **{name: downloaded(each) for name, each in kwargs.items()})

    call.__name__, call.__doc__ = function.__name__, f"It downloads, for `numpy.{function.__name__}`."
    return call


savez, savez_compressed = _downloading(np.savez, ".npz"), _downloading(np.savez_compressed, ".npz")
savetxt = _downloading(np.savetxt, "")
array2string, array_repr, array_str = map(_downloading, (np.array2string, np.array_repr, np.array_str))
