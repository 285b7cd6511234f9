"""A job's output file: checked before the work, and written whole or not at all."""

import errno
import itertools
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs import Hits

Arrays = NDArray[Any] | dict[str, Any]
"""The contents of a .npy or a .npz file."""


def check_writable(out: str, inputs: Iterable[str], flag: str = "--out") -> None:
    if not os.path.basename(out):
        raise tr.UsageError(f"{flag} {out}: needs the name of a file")
    with _writing(out, flag):
        with suppress(FileNotFoundError):
            # Renaming over a device such as /dev/null would replace the device.
            if not stat.S_ISREG(os.stat(out).st_mode):
                raise tr.UsageError(f"{flag} {out}: is a folder, a pipe or a device, not a file")
            if any(os.path.samefile(out, path) for path in inputs):
                raise tr.UsageError(f"{flag} {out}: is an input of this job; choose another name")
            if not os.access(out, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(out))) as probe:
            probe.write(b"\0")  # A full disk still takes an empty file.


def unused(name: str) -> str:
    """`name`, or if something has it, the first that is free of NAME-2, NAME-3 and so on."""
    stem, suffix = os.path.splitext(name)
    names = itertools.chain([name], (f"{stem}-{number}{suffix}" for number in itertools.count(2)))
    return next(itertools.filterfalse(os.path.lexists, names))


def write_new(name: str, arrays: Arrays) -> str:
    """Writes over nothing, and gives the name that it took."""
    with _writing(name):
        while True:
            with suppress(FileExistsError):  # Another job may be ending in this folder.
                open(out := unused(name), "xb").close()
                break
    try:
        write_arrays(out, arrays)
    except BaseException:
        os.unlink(out)
        raise
    return out


def write(out: str, hits: Hits) -> None:
    write_arrays(out, hits._asdict())


def write_arrays(out: str, arrays: Arrays) -> None:
    # Given a name instead of a file, NumPy would add a suffix to it.
    with replacing(out) as stream:
        if isinstance(arrays, dict):
            np.savez(stream, **arrays)
        else:
            # NumPy writes to a real file by C's stdio, and then its error does not give the cause.
            np.save(SimpleNamespace(write=stream.write), arrays)


def make_folder(out: str) -> None:
    with _writing(out):
        os.makedirs(out, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()


@contextmanager
def replacing(out: str) -> Iterator[BinaryIO]:
    target = os.path.realpath(out)
    partial = os.path.join(os.path.dirname(target), f".partial-{secrets.token_hex(8)}")
    with _writing(out):
        try:
            with open(partial, "xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(partial, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)


@contextmanager
def _writing(out: str, flag: str = "--out") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"the disk is full ({error.strerror})" if error.errno == errno.ENOSPC else error.strerror
        raise tr.UsageError(f"{flag} {out}: cannot be written: {cause or error}") from error
