"""An array that lies plainly in a file, and the reading of any stretch of one of its axes."""

import io
import math
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.files import tensors
from tensorrelay_workers.files.errors import reading
from tensorrelay_workers.files.locations import File, unchanged
from tensorrelay_workers.files.stored import StoredArray
from tensorrelay_workers.files.tensors import Tensor
from tensorrelay_workers.protocol.layout import Shape, resized, row_major

Stream = io.BufferedIOBase

_PAGE = 4096


@dataclass(frozen=True)
class Header:
    shape: Shape
    dtype: np.dtype[Any]
    """In the file's byte order."""
    offset: int
    fortran_order: bool = False
    member: str | None = None
    """The entry of a zip archive that `offset` counts from."""

    def read(self, stream: Stream, corner: Shape, out: NDArray[Any]) -> None:
        """Fills a C-ordered array of `dtype` with the box that starts at `corner`, reading only forwards.

        Axes are in the file's order: reversed, for Fortran's. Of those after the first on which the box is
        longer than 1, it may leave out positions of only one.
        """
        if not out.size:
            return
        shape = self.shape[::-1] if self.fortran_order else self.shape
        cut = max((axis for axis, extent in enumerate(out.shape) if extent < shape[axis]), default=0)
        first = self.offset + out.itemsize * sum(map(int.__mul__, corner, row_major(shape)))
        runs = out.reshape(math.prod(out.shape[:cut]), -1).view(np.uint8)
        _read_runs(stream, first, math.prod(shape[cut:]) * out.itemsize, runs)

    def fill(self, stream: Stream, corner: Shape, tensor: Tensor) -> None:
        """With the part that starts at `corner`, and is whole on every axis but one."""
        if self.fortran_order:
            layout = tensor.layout.permute(tuple(range(len(corner)))[::-1])
            tensor, corner = tensor._replace(layout=layout), corner[::-1]
        for start, chunk in tensor.chunks():
            with chunk.filling() as values:
                self.read(stream, tuple(map(int.__add__, corner, start)), values)
                if not self.dtype.isnative:
                    values.byteswap(inplace=True)


def _read_runs(stream: Stream, first: int, stride: int, runs: NDArray[np.uint8]) -> None:
    count, length = runs.shape
    if count == 1 or stride - length > _PAGE or stride > tensors.CHUNK_BYTES:
        for at, run in enumerate(runs):
            _read(stream, first + at * stride, run)
        return
    # The system reads whole pages anyway, and a call for each short run would take far longer.
    rows = np.empty((min(count, tensors.CHUNK_BYTES // stride), stride), np.uint8)
    for at in range(0, count, len(rows)):
        wanted = runs[at : at + len(rows)]
        _read(stream, first + at * stride, rows.reshape(-1)[: (len(wanted) - 1) * stride + length])
        wanted[:] = rows[: len(wanted), :length]


def _read(stream: Stream, position: int, out: NDArray[np.uint8]) -> None:
    # Plain reads, because a mapped file that shrinks kills its reader with SIGBUS.
    stream.seek(position)
    if stream.readinto(out.data) < len(out):
        raise EOFError("the data ends before its last element")


@dataclass(frozen=True, eq=False)
class ArrayFile(StoredArray):
    header: Header

    @property
    def fortran_order(self) -> bool:
        return self.header.fortran_order

    @classmethod
    def of(cls, file: File, header: Header) -> "ArrayFile":
        is_archived = header.member is not None
        return cls(file.label, header.shape, header.dtype, (file,), header, is_sequential=is_archived)

    def load(self, corner: Shape, tensor: Tensor) -> None:
        with self._opened() as stream:
            self.header.fill(stream, corner, tensor)

    def rows(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        header, order = self.header, -1 if self.header.fortran_order else 1
        with self._opened() as stream, ExitStack() as stack:
            if header.fortran_order and header.member is not None:
                # Each piece touches every column, and an archive can only be read forwards.
                spool: Any = stack.enter_context(tempfile.TemporaryFile())
                for column in np.ndindex(self.shape[:0:-1]):
                    for first, count in tensors.spans(start, stop - start, self.rows_in(tensors.CHUNK_BYTES)):
                        run = np.empty((*[1] * len(column), count), self.dtype)
                        header.read(stream, (*column, first), run)
                        spool.write(run.tobytes())
                stream, header = spool, replace(header, shape=resized(self.shape, 0, stop - start), offset=0)
                start, stop = 0, stop - start
            for first, count in tensors.spans(start, stop - start, self.rows_in(tensors.CHUNK_BYTES)):
                rows = np.empty(resized(self.shape, 0, count)[::order], self.dtype)
                header.read(stream, resized((0,) * rows.ndim, 0, first)[::order], rows)
                yield rows.T if header.fortran_order else rows

    @contextmanager
    def _opened(self) -> Iterator[Stream]:
        """Leaving the block verifies what was read, so use no value for good before then."""
        with unchanged(self.files[0]), reading(self.label), ExitStack() as stack:
            stream = stack.enter_context(self.files[0].open())
            if self.header.member is None:
                yield stream
            else:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                member = _Member(stack.enter_context(archive.open(self.header.member)))
                yield member
                member.seek(archive.getinfo(self.header.member).file_size)


class _Member(io.BufferedIOBase):
    """An entry of an archive, read forwards. zipfile verifies its CRC at its end, if no byte was skipped."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def seek(self, position: int, _: int = 0, /) -> int:
        if position < self._stream.tell():
            self._stream.seek(0)
        # From Python 3.12, zipfile's own seek skips, and turns the check off.
        while (gap := position - self._stream.tell()) > 0:
            if not self._stream.read(min(gap, tensors.CHUNK_BYTES)):
                raise EOFError("the entry is shorter than the archive says")
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        return bytes(self._stream.read(size))
