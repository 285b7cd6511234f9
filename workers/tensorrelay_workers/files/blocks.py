"""The blocks of a Ray Dataset, or a list of ObjectRefs. Tasks describe them, so the driver fetches none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from tensorrelay_workers.files import batches, tensors
from tensorrelay_workers.files.columns import Columns
from tensorrelay_workers.files.errors import library, through_library
from tensorrelay_workers.files.stored import StoredArray, joined
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape

# The tasks ask for no CPU, since the executor may hold them all, and so Ray would start a process for each.
_TASKS_AT_ONCE = 2


@dataclass(frozen=True, eq=False)
class Block(StoredArray):
    ref: Any
    chosen: Columns | None

    def rows(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        with through_library(self.label):
            value = ray.get(self.ref)
            whole: Any = batches.discovered(value) if self.chosen is None else _table(self.label, value)
            for first, count in tensors.spans(start, stop - start, self.rows_in(tensors.CHUNK_BYTES)):
                if self.chosen is None:
                    yield whole[first : first + count]
                    continue
                for batch in whole.slice(first, count).to_batches():
                    yield self.chosen.array(batch, first)
                    first += len(batch)


def of_dataset(dataset: Any) -> StoredArray:
    if not (refs := dataset.to_arrow_refs()):
        raise UsageError("the Dataset has no rows")
    return of_refs(refs, "the Dataset")


def of_refs(refs: Sequence[Any], label: str = "the list") -> StoredArray:
    task: Any = ray.remote(num_cpus=0)(_describe)
    labels, calls, parts = [f"block {at} of {label}" for at in range(len(refs))], list[Any](), []
    for at, ref in enumerate(refs):
        if at >= _TASKS_AT_ONCE:
            ray.wait([calls[at - _TASKS_AT_ONCE]])
        calls.append(task.remote(labels[at], ref))
    for own, ref, call in zip(labels, refs, calls, strict=True):
        try:
            answer = ray.get(call)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            raise UsageError(f"{own}: cannot be read: {type(cause).__name__}: {cause}") from error
        if isinstance(answer, UsageError):
            raise answer
        shape, dtype, chosen = answer
        parts.append(Block(own, shape, dtype, (), ref, chosen, columns=chosen.names if chosen else ()))
    return joined(label, parts)


def _describe(label: str, value: Any) -> tuple[Shape, np.dtype[Any], Columns | None] | UsageError:
    """Bad input is returned, as Ray would wrap it in a traceback."""
    try:
        with through_library(label):
            if not hasattr(value, "columns"):
                if not (array := batches.discovered(value)).ndim:
                    raise UsageError(
                        f"{label}: is a single number, and blocks are joined along their first axis"
                    )
                return array.shape, array.dtype, None
            table = _table(label, value)
            if not (len(table) or table.num_columns):
                return (0,), np.dtype(float), None
            remedy = "keep those that you want, as with dataset.select_columns"
            chosen = Columns.of(
                label, table.schema, (), lambda name: table[name][:1].combine_chunks(), remedy
            )
            return (len(table), *chosen.row_shape), chosen.dtype, chosen
    except UsageError as error:
        return error


def _table(label: str, value: Any) -> Any:
    arrow = library("pyarrow", "parquet", label)
    return value if isinstance(value, arrow.Table) else arrow.table(value)
