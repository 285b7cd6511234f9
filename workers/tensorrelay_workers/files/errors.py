"""Turns what the system and the formats' libraries raise into one line that names the file."""

import errno
import importlib
import socket
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tensorrelay_workers.protocol.errors import UsageError

_DAMAGE: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, EOFError)
with suppress(ImportError):  # Python may be built without it.
    import lzma

    _DAMAGE += (lzma.LZMAError,)


def library(module: str, extra: str, label: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{label}: needs {module.partition('.')[0]}, which {socket.gethostname()} lacks: "
            f"pip install '.[{extra}]' in a clone"
        ) from error


def write_error(path: str, error: OSError) -> str:
    cause = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = f"the disk is full ({cause})"
    return f"{path} cannot be written on {socket.gethostname()}: {cause}"


@contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(write_error(path, error)) from error


@contextmanager
def reading(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Remote file systems give only the path of what is missing.
        if isinstance(error, FileNotFoundError) and not error.strerror:
            raise UsageError(f"{label}: cannot be read: No such file or directory") from None
        raise UsageError(f"{label}: cannot be read: {error.strerror or error}") from error
    except UnicodeEncodeError as error:
        raise UsageError(f"{label!r}: the path holds a character that no file name can") from error
    except _DAMAGE as error:
        raise UsageError(f"{label}: the file is truncated or damaged ({error})") from error


@contextmanager
def through_library(label: str) -> Iterator[None]:
    """As `reading`, around a library whose codecs and clients each have errors of their own."""
    try:
        with reading(label):
            yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UsageError(f"{label}: cannot be read: {cause}") from error
