"""A node's kernels: a file each, in a folder that only this user can write.

Entries are machine code, so every access goes through a descriptor of the folder whose owner was checked.
Processes share the folder with no lock: a file appears by a rename, and anyone may remove one.
"""

import contextlib
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensorrelay_workers.cache.entry import KEY, MAX_BYTES, Entry, MalformedError

DEFAULT_LIMIT = 1 << 30

_SUFFIX = ".kernel"
_OURS = re.compile(rf"{KEY.pattern}\.(kernel|[0-9a-f]{{16}}\.part)")
_ABANDONED_SECONDS = 3600


class DiskError(Exception):
    """The folder or a file in it cannot be used. The message says which, and why."""


class File(NamedTuple):
    name: str
    size: int
    used: float
    ours: bool
    """Whether it is an entry, or the part of one, by its name. Nothing else is ever removed."""

    @property
    def key(self) -> str | None:
        return self.name.removesuffix(_SUFFIX) if self.ours and self.name.endswith(_SUFFIX) else None


class Disk:
    def __init__(self, folder: Path, limit: int = DEFAULT_LIMIT) -> None:
        self.folder = folder
        self.limit = limit
        self._allowance = 0
        """Bytes that may be written before the folder is measured again."""

    def get(self, key: str, *, touch: bool = True) -> Entry | None:
        """`touch` counts it as used."""
        name = key + _SUFFIX
        with self._opened() as folder:
            try:
                return None if folder is None else _read(folder, name, key, touch)
            except FileNotFoundError:
                return None
            except MalformedError as error:
                raise DiskError(f"{self.folder / name} {error}") from None
            except OSError as error:
                raise DiskError(f"{self.folder / name} cannot be read: {error.strerror}") from None

    def put(self, entry: Entry) -> bool:
        """Says whether it had to be written."""
        with contextlib.suppress(DiskError):
            if self.get(entry.key) == entry:
                return False
        data = entry.encode()
        if len(data) > (most := min(MAX_BYTES, self.limit)):
            raise DiskError(f"{entry.name} takes {len(data):,} bytes, and an entry may take {most:,}")
        part = f"{entry.key}.{secrets.token_hex(8)}.part"
        with self._opened(create=True) as folder:
            try:
                # No fsync: what a power cut tears fails its checksum, and is compiled again.
                descriptor = os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
                with open(descriptor, "wb") as file:
                    file.write(data)
                os.replace(part, entry.key + _SUFFIX, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(part, dir_fd=folder)
        self._allowance -= len(data)
        if self._allowance < 0:
            self._evict(entry.key)
        return True

    def files(self) -> list[File]:
        """All that the folder holds, most recently used first."""
        found = []
        with self._opened() as folder:
            for name in () if folder is None else os.listdir(folder):
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(name, dir_fd=folder)
                    ours = bool(_OURS.fullmatch(name)) and not stat.S_ISDIR(status.st_mode)
                    found.append(File(name, status.st_size, status.st_mtime, ours))
        return sorted(found, key=lambda file: (-file.used, file.name))

    def clear(self) -> list[File]:
        """Gives what it removed."""
        ours = [file for file in self.files() if file.ours]
        self._remove(ours)
        return ours

    def _evict(self, newest: str) -> None:
        files: list[File] = []
        doomed: list[File] = []
        for file in self.files():
            if file.key is not None:
                (files if file.size <= MAX_BYTES else doomed).append(file)
            elif file.ours and file.used < time.time() - _ABANDONED_SECONDS:
                doomed.append(file)
        total = sum(file.size for file in files)
        if total > self.limit:
            # Going below the limit saves a full cache from being measured at every write.
            for file in reversed(files):
                if total > self.limit * 0.9 and file.key != newest:
                    doomed.append(file)
                    total -= file.size
        self._remove(doomed)
        # Other processes write too, so each takes only a small share of the room on trust.
        self._allowance = min(self.limit - total, self.limit // 64)

    def _remove(self, files: list[File]) -> None:
        with self._opened() as folder:
            for file in () if folder is None else files:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file.name, dir_fd=folder)

    @contextlib.contextmanager
    def _opened(self, *, create: bool = False) -> Iterator[int | None]:
        """The folder's descriptor, or None if it is not there. An OSError within becomes a DiskError."""
        try:
            if create:
                for each in self.folder.parent, self.folder:
                    each.mkdir(0o700, parents=True, exist_ok=True)
            try:
                folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            except FileNotFoundError:
                if create:
                    raise
                yield None
                return
            try:
                if not _is_private(os.fstat(folder)):
                    raise DiskError(
                        f"{self.folder} is not trusted, because another user can write to it; "
                        "use a folder of your own with mode 700"
                    )
                yield folder
            finally:
                os.close(folder)
        except OSError as error:
            raise DiskError(f"{self.folder} cannot be used: {error.strerror}") from None


def _read(folder: int, name: str, key: str, touch: bool) -> Entry:
    # Resolution a FIFO would otherwise wait for a writer.
    descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise MalformedError("is not a regular file")
        if not _is_private(status):
            raise MalformedError("is not trusted, because another user can write to it")
        if status.st_size > MAX_BYTES:
            raise MalformedError(f"is over the limit of {MAX_BYTES >> 20} MiB")
        entry = Entry.decode(os.read(descriptor, status.st_size))
        if entry.key != key:
            raise MalformedError("holds another kernel")
        if touch:
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                os.utime(descriptor)
        return entry
    finally:
        os.close(descriptor)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
