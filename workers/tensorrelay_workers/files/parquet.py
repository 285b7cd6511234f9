"""Columns of a Parquet file, read through pyarrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.files import naming, tensors
from tensorrelay_workers.files.columns import Columns
from tensorrelay_workers.files.errors import library, through_library
from tensorrelay_workers.files.locations import File, LocalFile, unchanged
from tensorrelay_workers.files.stored import StoredArray

MAGIC = b"PAR1"
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Table(StoredArray):
    chosen: Columns

    def rows(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        with unchanged(self.files[0]), _opened(self.files[0]) as table:
            size, end = self.rows_in(tensors.CHUNK_BYTES), 0
            for group in range(table.num_row_groups):
                at, end = end, end + table.metadata.row_group(group).num_rows
                if max(at, start) >= min(end, stop):
                    continue
                for batch in table.iter_batches(size, [group], self.columns, use_threads=False):
                    low, high = max(at, start), min(at + len(batch), stop)
                    if low < high:
                        yield self.chosen.array(batch.slice(low - at, high - low), low)
                    if (at := at + len(batch)) >= stop:
                        break


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    parquet = library("pyarrow.parquet", "parquet", file.label)
    with through_library(file.label):
        source = file.path if isinstance(file, LocalFile) else file.open()
        # By default a row group's column is read whole, and a file may be one row group.
        table = parquet.ParquetFile(
            source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        try:
            yield table
        finally:
            table.close(force=True)


def find(file: File, path: str, name: str | None) -> Table:
    with _opened(file) as table:
        schema = table.schema_arrow

        def first_row(column: str) -> Any:
            batch = next(table.iter_batches(1, columns=[column], use_threads=False), None)
            return schema.empty_table()[column].combine_chunks() if batch is None else batch.column(column)

        asked = [] if name is None else [name] if name in schema.names else name.split(",")
        names = [naming.choose(schema.names, each, path, "column") for each in asked]
        # In a part with no rows, pandas cannot tell the type of a column of lists.
        if not table.metadata.num_rows and any(str(kind) == "null" for kind in schema.types):
            nothing = Columns(file.label, (), (), np.dtype(float))
            return Table(file.label, (0,), nothing.dtype, (file,), nothing)
        remedy = f"pick one as {path}:NAME, or several as {path}:NAME,NAME"
        chosen = Columns.of(file.label, schema, names, first_row, remedy)
        shape = (table.metadata.num_rows, *chosen.row_shape)
    return Table(file.label, shape, chosen.dtype, (file,), chosen, columns=chosen.names, is_sequential=True)
