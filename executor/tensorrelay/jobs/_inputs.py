"""The arrays and numbers that the iterative jobs are given, checked before any worker starts."""

import hashlib
import importlib
import math
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import tensorrelay as tr
from tensorrelay.jobs import _matrix_market, _table
from tensorrelay_workers.files import dlpack, hdf5, locations, parquet, sources
from tensorrelay_workers.files.arrays import ArrayFile
from tensorrelay_workers.files.stored import StoredArray

Source = str | os.PathLike[str] | ArrayLike | Any
"""An array, or anything else that `Executor.shard` reads."""

_BINARY = (np.lib.format.MAGIC_PREFIX, b"PK\3", hdf5.MAGIC, parquet.MAGIC)
_MATRIX_MARKET = (".mtx", ".mtx.gz", ".mtx.bz2")


class Input:
    """An array of real numbers. If it is stored in a binary format, only the workers load it.

    `table` is how to read it if it is a table, and None if the job has no such options for this input.
    """

    def __init__(self, source: Source, role: str, table: _table.Options | None = None) -> None:
        if table and table.header not in (None, True, False):
            raise tr.UsageError(f"header must be True, False or None; got {table.header!r:.80}")
        if table and table.decimal not in (None, ".", ","):
            raise tr.UsageError(f"decimal must be '.', ',' or None; got {table.decimal!r:.80}")
        self.label = role
        self.paths: list[str] = []
        """Of its local files."""
        self._data: Any = source
        path = ""
        if sources.is_path(source):
            self.label = os.fsdecode(source)  # type: ignore[arg-type]
            self.paths = [path := _expanded(self.label)]
        if is_table(path):
            self._data = read_table(self.label, table)
        elif table and any(option is not None for option in table):
            raise tr.UsageError(
                f"{self.label}: is not a text table, which --columns, --header and --decimal are for"
            )
        elif path.lower().endswith(_MATRIX_MARKET):
            # It stays sparse until the job has accepted the shape that it claims.
            self._data = sparse_matrix(path)
        elif (stored := sources.find(source)) is not None:
            self.label, self.paths, self._data = stored.label, stored.paths, stored
        elif hasattr(source, "toarray"):
            raise tr.UsageError(f"{role}: is a sparse matrix; it must be dense. Pass its .toarray()")
        else:
            with reading(self.label, "an array"):
                self._data = unmasked(source, role)
        self._describe(self._data.shape, self._data.dtype)

    def _dense(self) -> Any:
        """The array, in memory or stored."""
        with reading(self.label, "an array"):
            return self._data.toarray() if hasattr(self._data, "toarray") else self._data

    def _describe(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if (dtype.kind not in "biu" and "float" not in dtype.name) or dtype.itemsize > 8:
            raise tr.UsageError(f"{self.label}: holds {dtype}; it must be real numbers of at most 64 bits")
        self.shape = shape
        narrow = dtype.itemsize <= (4 if "float" in dtype.name else 2)
        self.dtype = np.dtype(np.float32 if narrow else np.float64)

    def shard(self, ex: tr.Executor) -> Any:
        """By rows, as float32 or float64. Every value is finite."""
        x = ex.shard(self._dense())
        if x.dtype != self.dtype:
            x, stored = tr.zeros_like(x, dtype=self.dtype), x
            x[...] = stored
        finite = tr.isfinite(x).all(axis=tuple(range(1, x.ndim)))
        if not finite.all():
            row = int(finite.argmin())
            raise tr.UsageError(f"{self.label}: row {row} holds a NaN or an infinity; values must be finite")
        return x

    def digest(self) -> str:
        stored = self._data
        if not isinstance(stored, StoredArray):
            return digest(self._dense())
        if isinstance(stored, ArrayFile):
            with reading(self.label, "an array"), stored.files[0].open() as stream:
                whole = hashlib.file_digest(stream, "sha256")
            return repr((stored.header.member, stored.header.offset, whole.hexdigest()))
        values = hashlib.sha256()
        for rows in stored.rows(0, stored.shape[0]):
            values.update(np.ascontiguousarray(rows, stored.dtype).reshape(-1).view(np.uint8).data)
        return f"{stored.dtype} {stored.shape} {values.hexdigest()}"


def read_table(label: str, options: _table.Options | None = None) -> np.ndarray[Any, Any]:
    with reading(label, "a table of numbers"):
        return _table.read(_expanded(label), options)


def unmasked(source: Any, role: str) -> np.ndarray[Any, Any]:
    """As an array. `np.asarray` alone would use the values that a mask hides, also in a list of rows."""
    rows = source if isinstance(source, list | tuple) else [source]
    if any(isinstance(row, np.ma.MaskedArray) and np.ma.is_masked(row) for row in rows):
        raise tr.UsageError(
            f"{role}: has masked elements, and a tensor has no mask. Drop them, or pass array.filled(value)"
        )
    return dlpack.asarray(source)


def digest(array: np.ndarray[Any, Any]) -> str:
    values = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype} {array.shape} {hashlib.sha256(values.data).hexdigest()}"


def scipy(module: str) -> Any:
    try:
        return importlib.import_module(f"scipy.{module}")
    except ImportError as error:
        raise tr.UsageError('sparse matrices need SciPy: pip install ".[sparse]" in a clone') from error


def sparse_matrix(source: Any) -> Any:
    """A SciPy array, from Matrix Market, `scipy.sparse.save_npz`, a table, a matrix or any stored array.

    It keeps its format, because CSR takes memory for each row, and a tiny file can claim billions.
    """
    sparse = scipy("sparse")
    if not sources.is_path(source):
        with reading("matrix", "a matrix"):
            stored = sources.find(source)
            return _as_sparse(source, sparse) if stored is None else _stored_matrix(stored, sparse)
    path = _expanded(os.fsdecode(source))
    location = locations.of(path)
    with reading(path, "a table of numbers"):
        if is_table(path) and not _matrix_market.has_banner(partial(open, path, "rb")):
            return _as_sparse(_table.read(path), sparse)
    with reading(path, "a Matrix Market file or a .npz of scipy.sparse.save_npz"):
        if location.exists() and not location.is_folder():
            opened = location.file(path).open
            with opened() as stream:
                start = stream.read(9)
                stream.seek(0)
                if start.startswith(b"PK"):
                    matrix = sparse.load_npz(stream)
                    if hasattr(matrix, "check_format"):
                        matrix.check_format()
                    return _as_sparse(matrix, sparse)
            if not _is_binary(start):
                return _matrix_market.read(opened, sparse)
        return _stored_matrix(sources.find(path), sparse)


def _stored_matrix(stored: Any, sparse: Any) -> Any:
    """A few rows at a time, so that its zeros are never all in memory."""
    if len(stored.shape) != 2 or not math.prod(stored.shape):
        raise tr.UsageError(f"{stored.label}: is not square, or is empty: its shape is {stored.shape}")
    return sparse.vstack([_as_sparse(rows, sparse) for rows in stored.rows(0, stored.shape[0])], "csr")


def _as_sparse(matrix: Any, sparse: Any) -> Any:
    if not sparse.issparse(matrix):
        matrix = unmasked(matrix, "matrix")
        if "float" in matrix.dtype.name:  # SciPy takes no narrow float, and only this machine's byte order.
            matrix = matrix.astype(np.float32 if matrix.itemsize <= 4 else np.float64, copy=False)
        elif matrix.dtype.kind in "biu":
            matrix = matrix.astype(np.float64)
    elif matrix.dtype.kind in "biu":
        # SciPy adds up repeated entries in their own dtype, where they wrap.
        entries = matrix.tocoo()
        matrix = sparse.coo_array((entries.data.astype(np.float64), entries.coords), shape=entries.shape)
    return matrix if sparse.issparse(matrix) else sparse.csr_array(matrix)


def is_table(path: str) -> bool:
    """By its suffix, unless it starts as a binary file does: people give `.dat` to those too."""
    if not path.lower().endswith(_table.SUFFIXES) or "://" in path:
        return False
    if not os.path.isfile(path):  # It may be a pipe, which can be read only once, or FILE:NAME.
        return os.path.exists(path) or ":" not in path
    with reading(path, "a file"), open(path, "rb") as stream:
        return not _is_binary(stream.read(9))


def _is_binary(start: bytes) -> bool:
    # The header of a .safetensors follows its length.
    return start.startswith(_BINARY) or start[7:] == b"\0{"


def _expanded(path: str) -> str:
    with reading(path, "a path"):
        return os.path.expanduser(path)


@contextmanager
def reading(label: str, kind: str) -> Iterator[None]:
    try:
        yield
    except tr.Error:
        raise
    except OSError as error:
        raise tr.UsageError(f"{label}: cannot be read: {error.strerror or error}") from error
    except MemoryError as error:
        raise tr.UsageError(f"{label}: is too large for this machine's memory") from error
    except Exception as error:  # Each parser and decompressor has errors of its own.
        raise tr.UsageError(f"{label}: cannot be read as {kind}: {error}") from error


def count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
        raise tr.UsageError(f"{name} must be a whole number, {least} or more; got {value!r:.80}")
    return int(value)


def real(name: str, value: Any, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not (math.isfinite(value) and 0 <= float(value) <= most):
        wanted = "0 or more" if most == math.inf else f"from 0 to {most}"
        raise tr.UsageError(f"{name} must be a finite number, {wanted}; got {value!r:.80}")
    return float(value)


def unit_scale(x: Any) -> float:
    """The power of two that brings the largest of `x` near 1. It keeps squares in range, exactly."""
    limits = np.finfo(x.dtype)
    return 2.0 ** -min(max(math.frexp(float(abs(x).max()))[1], limits.minexp), -limits.minexp)
