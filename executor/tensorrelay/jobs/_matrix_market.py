"""Reads Matrix Market files. What is malformed is a ValueError."""

import bz2
import gzip
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

Opener = Callable[[], Any]
"""Gives the file as a new binary stream."""

_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open}
_MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_FIELDS = ("real", "double", "integer", "unsigned-integer", "pattern")


def read(opened: Opener, sparse: Any) -> Any:
    """A COO array of float64. `sparse` is `scipy.sparse`.

    `scipy.io.mmread` takes "2.0D+01" and "2,5" for 2, and some last lines make it crash the process.
    """
    with _text(opened) as stream:
        dense, pattern, symmetry = _banner(stream.readline(1000))
        sizes: list[str] = next((words for line in stream if (words := line.partition("%")[0].split())), [])
        if len(sizes) != 3 - dense or not all(map(str.isdecimal, sizes)):
            wanted = "rows and columns" if dense else "rows, columns and entries"
            raise ValueError(f"its comments must be followed by its {wanted}; got {' '.join(sizes)!r:.80}")
        fields = [("row", "i8"), ("column", "i8")] * (not dense) + [("value", "f8")] * (not pattern)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # There may be no entries.
            entries = np.loadtxt(stream, dtype=fields, comments="%", ndmin=1)

    rows, columns, mirror = int(sizes[0]), int(sizes[1]), _MIRRORS[symmetry]
    if mirror and rows != columns:
        raise ValueError(f"it is marked {symmetry}, but has {rows:,} rows and {columns:,} columns")
    count = (rows * (rows + mirror) // 2 if mirror else rows * columns) if dense else int(sizes[2])
    if count != len(entries):
        raise ValueError(f"it has {len(entries):,} entries, and its sizes call for {count:,}")
    values = np.ones(count) if pattern else entries["value"]
    if dense:
        j, i = np.triu_indices(rows, int(mirror < 0)) if mirror else np.divmod(np.arange(count), rows)
        i, j, values = (each[values != 0] for each in (i, j, values))
    else:
        i, j = entries["row"] - 1, entries["column"] - 1
        if (outside := (i < 0) | (i >= rows) | (j < 0) | (j >= columns)).any():
            at = outside.argmax()
            raise ValueError(f"entry ({i[at] + 1}, {j[at] + 1}) is out of bounds, which count from 1")
    if mirror:
        off = (i != j) & (values != 0)
        if (i < j).any() and (i > j).any():
            # Only the rows in use are numbered, so that the size which the file claims costs no memory.
            used, places = np.unique(np.r_[i, j], return_inverse=True)
            given = sparse.csr_array((off, tuple(places.reshape(2, -1))), shape=(len(used), len(used)))
            if given.multiply(given.T).count_nonzero():
                raise ValueError(f"it is marked {symmetry}, but lists both triangles. Mark it general")
        i, j, values = np.r_[i, j[off]], np.r_[j, i[off]], np.r_[values, mirror * values[off]]
    return sparse.coo_array((values, (i, j)), shape=(rows, columns))


def has_banner(opened: Opener) -> bool:
    with _text(opened) as stream:
        return bool(stream.readline(1000).lower().lstrip(" %").startswith("matrixmarket"))


@contextmanager
def _text(opened: Opener) -> Iterator[Any]:
    with opened() as stream:
        decompressed = _COMPRESSIONS.get(stream.read(2), nullcontext)
        stream.seek(0)
        with decompressed(stream) as plain, io.TextIOWrapper(plain, "utf-8-sig", "replace") as text:
            yield text


def _banner(line: str) -> tuple[bool, bool, str]:
    """Whether the file lists every element, whether it lists only positions, and its symmetry."""
    match line.lower().lstrip(" %").split():
        case ["matrixmarket", "matrix", "coordinate" | "array" as layout, field, symmetry] if (
            symmetry in _MIRRORS and (layout, field) != ("array", "pattern")
        ):
            if field not in _FIELDS:
                raise ValueError(f"it holds {field} numbers; it must be real")
            return layout == "array", field == "pattern", symmetry
    raise ValueError("its first line must be like '%%MatrixMarket matrix coordinate real general'")
