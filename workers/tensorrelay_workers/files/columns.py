"""The columns of an Arrow table as one array, for Parquet files and Ray Data's blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.files import naming
from tensorrelay_workers.files.errors import library
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape


@dataclass(frozen=True)
class Columns:
    """One column keeps the shape of its rows. Several lie side by side, in the dtype that holds them all."""

    label: str
    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(
        cls, label: str, schema: Any, names: Sequence[str], first_row: Callable[[str], Any], remedy: str
    ) -> "Columns":
        """With no names, all columns. `first_row` gives a column's start, for lists of no fixed size."""
        types = library("pyarrow.types", "parquet", label)
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        chosen = [*names] or [name for name in schema.names if name not in index]
        if not chosen:
            raise UsageError(f"{label}: holds no columns")
        shapes, dtypes = [], []
        for name in chosen:
            declared = schema.field(name).type
            kind, sizes = getattr(declared, "storage_type", declared), []
            while types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind):
                sizes.append(getattr(kind, "list_size", None))
                kind = kind.value_type
            is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
            if not names and len(chosen) > 1 and (sizes or not is_number):
                raise UsageError(f"{label}: has the columns {naming.listed(chosen)}; {remedy}")
            order = [*(getattr(declared, "permutation", None) or ())]
            if not is_number or order != sorted(order):
                raise UsageError(f"{label}: column {name!r} holds {declared}, not numbers or lists of them")
            shape = tuple(getattr(declared, "shape", sizes))
            shapes.append(_measured(first_row(name), len(sizes)) if None in shape else shape)
            dtypes.append(np.dtype(kind.to_pandas_dtype()))
        return cls(label, (*chosen,), (*shapes,), np.result_type(*dtypes))

    @property
    def row_shape(self) -> Shape:
        return self.shapes[0] if len(self.names) == 1 else (sum(map(math.prod, self.shapes)),)

    def array(self, batch: Any, first_row: int) -> NDArray[Any]:
        columns = [
            self._values(batch.column(name), name, shape, first_row)
            for name, shape in zip(self.names, self.shapes, strict=True)
        ]
        if len(columns) == 1:
            return columns[0].reshape(len(batch), *self.row_shape)
        return np.concatenate([column.T for column in columns], dtype=self.dtype).T

    def _values(self, column: Any, name: str, shape: Shape, first_row: int) -> NDArray[Any]:
        count, column = len(column), getattr(column, "storage", column)

        def refuse(wrong: NDArray[np.bool_], fault: str) -> None:
            if wrong.any():
                row = first_row + int(wrong.argmax()) * count // len(wrong)
                raise UsageError(f"{self.label}: row {row} of column {name!r} {fault}")

        depth = 0
        while hasattr(column.type, "value_type"):
            if column.null_count:
                refuse(column.is_null().to_numpy(zero_copy_only=False), "is null")
            is_nested = hasattr(column.type.value_type, "value_type")
            if not hasattr(column.type, "list_size"):
                # A tensor type keeps all of a row's remaining axes in its innermost list.
                length = shape[depth] if is_nested else math.prod(shape[depth:])
                refuse(np.diff(column.offsets.to_numpy()) != length, f"does not have the shape {shape}")
            column, depth = column.flatten(), depth + 1
        # A missing float becomes NaN, since that is what pandas writes as missing.
        if column.null_count and np.dtype(column.type.to_pandas_dtype()).kind != "f":
            refuse(column.is_null().to_numpy(zero_copy_only=False), "is null")
        values: NDArray[Any] = column.to_numpy(zero_copy_only=False)
        return values.reshape(count, math.prod(shape))


def _measured(column: Any, depth: int) -> Shape:
    shape, column = [], getattr(column, "storage", column)
    for _ in range(depth):
        column = column.slice(0, 1).flatten()
        shape.append(len(column))
    return tuple(shape)
