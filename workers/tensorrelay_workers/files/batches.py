"""The array in a user's ObjectRef."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import MAX_RANK, Layout

_ONE_COLUMN = "Ray Data's to_numpy_refs(column=...) gives ObjectRefs of arrays"


def declared(value: Any, layout: Layout) -> NDArray[Any]:
    array = np.asarray(value)
    if array.shape != layout.shape or array.dtype.name != layout.dtype:
        raise ValueError(
            f"the ObjectRef holds {array.dtype.name} {array.shape}, "
            f"but the tensor was declared as {layout.dtype} {layout.shape}"
        )
    return _native(array)


def discovered(value: Any) -> NDArray[Any]:
    """An array of any shape, or the only column of a batch."""
    if isinstance(value, Mapping):
        if len(value) != 1:
            raise ValueError(
                f"the ObjectRef holds a batch with the columns {list(value)!r:.200}, and a tensor takes one. "
                + _ONE_COLUMN
            )
        (value,) = value.values()
    # NumPy would cast the columns of an Arrow or a pandas block to one dtype.
    if hasattr(value, "columns"):
        raise TypeError(f"the ObjectRef holds a {type(value).__name__}, which is a table. {_ONE_COLUMN}")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("the ObjectRef holds a masked array, and a tensor has no mask. Store array.filled()")
    array = _stacked(np.asarray(value))
    if array.dtype.name not in DTYPES or array.ndim > MAX_RANK:
        raise TypeError(
            f"the ObjectRef holds a {type(value).__name__} of {array.dtype} {array.shape}; a tensor has at "
            f"most {MAX_RANK} dimensions, and is one of {', '.join(DTYPES)}"
        )
    return _native(array)


def _stacked(array: NDArray[Any]) -> NDArray[Any]:
    """Ray Data gives a column of lists, which is how Parquet holds embeddings, as an array of arrays."""
    if array.dtype != object or array.ndim != 1 or not any(isinstance(row, np.ndarray) for row in array):
        return array
    rows = [_stacked(np.asarray(row)) for row in array]
    for at, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise ValueError(
                f"the ObjectRef holds rows of different shapes: row 0 is {rows[0].shape} and row {at} is "
                f"{row.shape}. Pad them, or drop those that are null"
            )
    return np.stack(rows)


def _native(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(array.dtype.newbyteorder("="), copy=False)
