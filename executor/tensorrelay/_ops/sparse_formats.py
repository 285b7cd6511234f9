"""SciPy's formats on the host: checked, turned into entries by rows, and turned back exactly as they were."""

import importlib
import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorrelay._ir import layouts
from tensorrelay._ops import checks
from tensorrelay_workers.protocol.errors import UsageError

FORMATS = ("coo", "csr", "csc", "bsr")

Array = NDArray[Any]


class Form(NamedTuple):
    """What it takes, beside the entries, to give a matrix back as it came."""

    kind: Any
    format: str
    shape: tuple[int, int]
    block: tuple[int, int]
    index_dtypes: tuple[np.dtype[Any], ...]


class Entries(NamedTuple):
    """A matrix as CSR. The arrays may be the user's own."""

    indptr: Array
    indices: Array
    values: Array
    order: Array | None
    """Where each entry is in the stored order, unless that is the same."""


def is_scipy(value: Any) -> bool:
    """It imports nothing: whoever has such a matrix has imported SciPy."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def _scipy(op: str) -> Any:
    try:
        return importlib.import_module("scipy.sparse")
    except ImportError:
        raise UsageError(
            f'{op}: needs SciPy, which is the extra `sparse`. Run `pip install ".[sparse]"` in a clone'
        ) from None


def by_rows(op: str, matrix: Any) -> tuple[Form, Entries, bool]:
    """Also says whether the columns of every row strictly ascend."""
    scipy = _scipy(op)
    form, (major, minor), values = _checked(op, scipy, matrix)
    index = np.dtype("int32" if max(*form.shape, values.size) < 1 << 31 else "int64")
    major, minor = major.astype(index, copy=False), minor.astype(index, copy=False)
    if form.format == "csr":
        entries = Entries(major, minor, values, None)
    else:
        entries = _sorted(scipy, form.shape, *_coordinates(form, major, minor), values)
        entries = Entries(
            entries.indptr.astype(index, copy=False),
            entries.indices.astype(index, copy=False),
            entries.values,
            None if entries.order is None else entries.order.astype(index, copy=False),
        )
    # A new object, as the user's remembers an answer that may no longer hold.
    fresh = scipy.csr_array((entries.indices, entries.indices, entries.indptr), shape=form.shape)
    return form, entries, bool(fresh.has_canonical_format)


def restored(form: Form, entries: Entries) -> Any:
    major, minor, values, order = entries
    if form.format != "csr":
        rows, columns = _expanded(major), minor
        if order is not None:
            rows, columns, values = (_placed(each, order) for each in (rows, columns, values))
        major, minor = (columns, rows) if form.format == "csc" else (rows, columns)
    if form.format == "bsr":
        area = math.prod(form.block)
        major, minor = major[::area] // form.block[0], minor[::area] // form.block[1]
        values = values.reshape(-1, *form.block)
    if form.format in ("csc", "bsr"):
        major = np.concatenate([[0], np.bincount(major, minlength=_extents(form)[0]).cumsum()])
    major, minor = (
        major.astype(form.index_dtypes[0], copy=False),
        minor.astype(form.index_dtypes[1], copy=False),
    )
    # The constructors choose an index dtype of their own.
    if form.format == "coo":
        matrix = form.kind((values, (major, minor)), shape=form.shape)
        matrix.coords = (major, minor)
    else:
        matrix = form.kind((values, minor, major), shape=form.shape)
        matrix.indptr, matrix.indices = major, minor
    return matrix


def _checked(op: str, scipy: Any, matrix: Any) -> tuple[Form, tuple[Array, Array], Array]:
    """Gives `indptr` and `indices`, or for COO the rows and columns, and the values as a vector."""
    if not scipy.issparse(matrix) or matrix.format not in FORMATS:
        hint = "matrix.tocsr()" if scipy.issparse(matrix) else "scipy.sparse.csr_array(matrix)"
        raise UsageError(
            f"{op}: takes a SciPy COO, CSR, CSC or BSR matrix, got {type(matrix).__name__}. Pass {hint}"
        )
    if len(matrix.shape) != 2:
        raise UsageError(f"{op}: needs two dimensions, got shape {matrix.shape}. Reshape it")
    values, name = checks.host_array(op, matrix.data), matrix.format
    if values.dtype.kind not in "iu" and values.dtype.name not in ("float32", "float64"):
        raise UsageError(
            f"{op}: a sparse matrix holds integers, float32 or float64, got {values.dtype}. Use .astype"
        )
    shape = (int(matrix.shape[0]), int(matrix.shape[1]))
    layouts.require_sane(op, (shape[0] + 1,), "int64")
    if values.ndim != (3 if name == "bsr" else 1):
        wanted = "(blocks, rows, columns)" if name == "bsr" else "a vector"
        raise _malformed(op, name, f"data must be {wanted}, got shape {values.shape}")
    block = (values.shape[1], values.shape[2]) if name == "bsr" else (1, 1)
    if 0 in block or shape[0] % block[0] or shape[1] % block[1]:
        raise _malformed(op, name, f"blocks of {block} do not tile its shape, {shape}")

    roles = ("row", "col") if name == "coo" else ("indptr", "indices")
    major, minor = (np.asarray(getattr(matrix, role)) for role in roles)
    form = Form(type(matrix), name, shape, block, (major.dtype, minor.dtype))
    (majors, minors), count = _extents(form), len(values)
    lengths = (count if name == "coo" else majors + 1, count)
    for role, array, length in zip(roles, (major, minor), lengths, strict=True):
        if array.dtype.kind not in "iu" or array.shape != (length,):
            raise _malformed(op, name, f"{role} must be {length} integers, got {array.dtype} {array.shape}")
    if name == "coo":
        _require_within(op, name, roles[0], major, majors)
    elif major[0] != 0 or major[-1] != count:
        raise _malformed(op, name, f"indptr must run from 0 to {count}, got {major[0]} to {major[-1]}")
    elif (falls := major[1:] < major[:-1]).any():
        at = int(falls.argmax())
        raise _malformed(op, name, f"indptr must not decrease, but indptr[{at + 1}] is {major[at + 1]}")
    _require_within(op, name, roles[1], minor, minors)
    return form, (major, minor), values.reshape(-1)


def _require_within(op: str, name: str, role: str, indices: Array, extent: int) -> None:
    if indices.size and (int(indices.min()) < 0 or int(indices.max()) >= extent):
        at = int(((indices < 0) | (indices >= extent)).argmax())
        raise _malformed(op, name, f"{role}[{at}] is {indices[at]}, but must be from 0 to {extent - 1}")


def _malformed(op: str, name: str, fault: str) -> UsageError:
    return UsageError(
        f"{op}: the {name.upper()} matrix is malformed: {fault}. Correct the arrays it is made of"
    )


def _extents(form: Form) -> tuple[int, int]:
    """In blocks: along the axis that `indptr` covers, and along the other."""
    rows, columns = form.shape[0] // form.block[0], form.shape[1] // form.block[1]
    return (columns, rows) if form.format == "csc" else (rows, columns)


def _expanded(indptr: Array) -> Array:
    return np.repeat(np.arange(len(indptr) - 1, dtype=indptr.dtype), np.diff(indptr))


def _placed(array: Array, order: Array) -> Array:
    placed = np.empty_like(array)
    placed[order] = array
    return placed


def _coordinates(form: Form, major: Array, minor: Array) -> tuple[Array, Array]:
    """The row and the column of every entry, in the stored order."""
    major = major if form.format == "coo" else _expanded(major)
    if form.format != "bsr":
        return (minor, major) if form.format == "csc" else (major, minor)
    within = np.indices(form.block, minor.dtype).reshape(2, -1)
    rows, columns = (each[:, None] * form.block[at] + within[at] for at, each in enumerate((major, minor)))
    return rows.reshape(-1), columns.reshape(-1)


def _sorted(scipy: Any, shape: tuple[int, int], rows: Array, columns: Array, values: Array) -> Entries:
    # With a column for each entry, SciPy's change of format is a counting sort that merges no duplicates.
    count = len(rows)
    each = np.arange(count + 1, dtype=rows.dtype)
    grouped = scipy.csc_array((columns, rows, each), shape=(shape[0], count)).tocsr()
    matrix = scipy.csr_array((grouped.indices, grouped.data, grouped.indptr), shape=shape)
    matrix.sort_indices()
    if np.array_equal(matrix.data, each[:-1]):
        return Entries(matrix.indptr, matrix.indices, values, None)
    return Entries(matrix.indptr, matrix.indices, values[matrix.data], matrix.data)
