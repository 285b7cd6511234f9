"""Where a file is, on a mounted file system or at an fsspec address, and whether it has changed."""

import functools
import glob
import importlib.util
import os
import pickle
import socket
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tensorrelay_workers.files.errors import library, reading, through_library
from tensorrelay_workers.protocol.errors import UsageError

COMPARED_BYTES = 64 << 20
"""The largest file whose copies are compared whole. The driver has to read all that is compared."""
_S3 = "s3://"
_PAGE = 4096
_SAMPLES = 16
_READ_AHEAD_BYTES = 256 << 10
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "mtime")


@dataclass(frozen=True)
class Local:
    text: str
    """As the user wrote it."""

    def exists(self) -> bool:
        return os.path.exists(self.text)

    def is_folder(self) -> bool:
        return os.path.isdir(self.text)

    def names(self) -> list[str]:
        return os.listdir(self.text)

    def child(self, name: str) -> "Local":
        return Local(os.path.join(self.text, name))

    def matches(self) -> list["Location"]:
        return [Local(path) for path in glob.glob(self.text, recursive=True)]

    def file(self, label: str, *, is_part: bool = False) -> "LocalFile":
        """A part is only sampled, or the driver would read the whole of a folder of small files."""
        status = os.stat(self.text)
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{label}: is a pipe or a device, not a file")
        path, size = os.path.realpath(self.text), status.st_size
        is_sampled = size > (_PAGE * _SAMPLES if is_part else COMPARED_BYTES)
        checksum = _fingerprint(path, size, is_sampled)
        return LocalFile(label, path, size, status.st_mtime_ns, socket.gethostname(), is_sampled, checksum)


@dataclass(frozen=True)
class Remote:
    text: str
    path: str
    """Within its file system."""
    pickled_system: bytes
    """With the driver's settings. It is bytes, so that a missing library fails one op and not a batch."""

    @classmethod
    def at(cls, address: str) -> "Remote":
        fsspec = _fsspec(address)
        with through_library(address):
            if address.startswith(_S3) and not importlib.util.find_spec("s3fs"):
                library("pyarrow", "s3", address)
                system = library("tensorrelay_workers.files.arrow_s3", "s3", address).connect()
                path = address.removeprefix(_S3).rstrip("/")
            else:
                system, path = fsspec.url_to_fs(address)
            found = cls(address, path, pickle.dumps(system))
            found.system.invalidate_cache()
            return found

    @property
    def system(self) -> Any:
        _fsspec(self.text)
        return _unpickled(self.pickled_system)

    def exists(self) -> bool:
        return bool(self.system.exists(self.path))

    def is_folder(self) -> bool:
        # On a web server, `isdir` would download the file to look for links.
        return bool(self.system.info(self.path)["type"] == "directory")

    def names(self) -> list[str]:
        listed = (path.rstrip("/") for path in self.system.ls(self.path, detail=False))
        return [path.rpartition("/")[2] for path in listed if path != self.path.rstrip("/")]

    def child(self, name: str) -> "Remote":
        return replace(self, text=f"{self.text.rstrip('/')}/{name}", path=f"{self.path.rstrip('/')}/{name}")

    def matches(self) -> list["Location"]:
        system = self.system
        return [replace(self, text=system.unstrip_protocol(at), path=at) for at in system.glob(self.path)]

    def version(self) -> dict[str, Any]:
        (system := self.system).invalidate_cache(self.path)
        facts = system.info(self.path)
        return {key: facts[key] for key in _VERSION_KEYS if key in facts}

    def file(self, label: str, *, is_part: bool = False) -> "RemoteFile":
        version = self.version()
        if version.get("size") is None:
            raise UsageError(f"{label}: the server does not give its size, so it cannot be read in parts")
        return RemoteFile(label, self, version["size"], version)


Location = Local | Remote


def of(text: str) -> Location:
    return Remote.at(text) if "://" in text else Local(os.path.expanduser(text))


@functools.lru_cache(maxsize=8)
def _unpickled(system: bytes) -> Any:
    """The parts of a folder share one client, with its connections and its credentials."""
    return pickle.loads(system)


def _fsspec(address: str) -> Any:
    return library("fsspec", "s3" if address.startswith(_S3) else "remote", address)


def _fingerprint(path: str, size: int, is_sampled: bool) -> int:
    """A checksum of the file, or of pages spread from its first to its last."""
    checksum = 0
    with open(path, "rb", buffering=0) as file:
        if not is_sampled:
            while chunk := file.read(32 * _PAGE):
                checksum = zlib.crc32(chunk, checksum)
            return checksum
        for number in range(_SAMPLES):
            file.seek(max(size - _PAGE, 0) * number // (_SAMPLES - 1))
            checksum = zlib.crc32(file.read(_PAGE), checksum)
    return checksum


@dataclass(frozen=True)
class LocalFile:
    label: str
    """What messages call it."""
    path: str
    """Absolute, because a worker has a working directory of its own."""
    size: int
    modified_ns: int
    host: str
    """The machine that it was found on."""
    is_sampled: bool
    fingerprint: int

    def open(self) -> Any:
        return open(self.path, "rb")

    def check_unchanged(self) -> None:
        with reading(self.label):
            now = os.stat(self.path)
            if self.host == socket.gethostname():
                same, why = now.st_mtime_ns == self.modified_ns, ""
            else:
                # Another machine may hold a copy, whose time of modification may be its own.
                same = _fingerprint(self.path, self.size, self.is_sampled) == self.fingerprint
                why = f" on {self.host}, or this machine has another version of it"
        if now.st_size != self.size or not same:
            raise UsageError(f"{self.label}: the file has changed since it was opened{why}")
        # To the second, which is all that tar and container images keep.
        if self.is_sampled and now.st_mtime_ns // 10**9 != (second := self.modified_ns // 10**9):
            raise UsageError(
                f"{self.label}: this machine may have another version than {self.host}, as the times of "
                "modification differ. Copy the file with its time, as `rsync -t` does. If it is the same, "
                f"give it that time with `touch -d @{second}`"
            )


@dataclass(frozen=True)
class RemoteFile:
    label: str
    location: Remote
    size: int
    version: dict[str, Any]

    def open(self) -> Any:
        with through_library(self.label):
            # Each file system's own files differ in what they offer, and some read 50 MB ahead.
            return _fsspec(self.location.text).spec.AbstractBufferedFile(
                self.location.system, self.location.path, block_size=_READ_AHEAD_BYTES, size=self.size
            )

    def check_unchanged(self) -> None:
        with through_library(self.label):
            if self.location.version() != self.version:
                raise UsageError(f"{self.label}: the file has changed since it was opened")


File = LocalFile | RemoteFile


@contextmanager
def unchanged(file: File) -> Iterator[None]:
    file.check_unchanged()
    yield
    file.check_unchanged()
