"""The file of hits: checked before the work, and written whole or not at all."""

import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

import tensorrelay as tr
from tensorrelay.jobs import Hits


def check_writable(out: str, inputs: Iterable[str]) -> None:
    if not os.path.basename(out):
        raise tr.UsageError(f"--out {out}: needs the name of a file")
    with _writing(out):
        with suppress(FileNotFoundError):
            # Renaming over a device such as /dev/null would replace the device.
            if not stat.S_ISREG(os.stat(out).st_mode):
                raise tr.UsageError(f"--out {out}: is a folder, a pipe or a device, not a file")
            if any(os.path.samefile(out, path) for path in inputs):
                raise tr.UsageError(f"--out {out}: is an input of this search; choose another name")
            if not os.access(out, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(out))).close()


def write(out: str, hits: Hits) -> None:
    target = os.path.realpath(out)
    partial = os.path.join(os.path.dirname(target), f".hits-{secrets.token_hex(8)}")
    with _writing(out):
        try:
            # Given a name instead of a file, NumPy would add ".npz" to it.
            with open(partial, "xb") as stream:
                np.savez(stream, indices=hits.indices, scores=hits.scores)
                stream.flush()
                os.fsync(stream.fileno())
            os.replace(partial, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)


@contextmanager
def _writing(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise tr.UsageError(f"--out {out}: cannot be written: {error.strerror or error}") from error
