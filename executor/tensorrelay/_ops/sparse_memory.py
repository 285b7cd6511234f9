"""Making, reading, recovering and ending sparse matrices. One is a few tensors, which may be split."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorrelay._client.token import Token
from tensorrelay._ir.placement import PerWorker, Placement
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks, joins, memory, sparse_formats, transfer
from tensorrelay._ops.handle import Tensor, blank
from tensorrelay._ops.sparse_formats import Entries, Form
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError


class Rows(NamedTuple):
    """A matrix as the kernels take it: each worker's rows as a CSR matrix of their own."""

    indptr: Tensor
    indices: Tensor
    values: Tensor


class Transposed(NamedTuple):
    rows: Rows
    order: Tensor
    """Where each of its entries is in the original."""
    written: Token[Any]
    """The write to the original's values that it copies."""


class Sparse:
    """A sparse matrix as the ops know it. Users get its public subclass."""

    __slots__ = (
        "__weakref__",
        "_canonical",
        "_ended",
        "_form",
        "_order",
        "_placement",
        "_rows",
        "_touched",
        "_transposed",
    )

    def __init__(self, stream: Stream, site: str, matrix: Any, worker: int | None, after: Any) -> None:
        """Internal. With no worker, the rows are split evenly over all."""
        form, entries, canonical = sparse_formats.by_rows(op_of(site), matrix)
        after = checks.dependencies(stream, site, after)
        placement = (
            Placement.even(stream.workers, 0, form.shape[0]) if worker is None else Placement.on(worker)
        )
        spans = [box[0] for box in placement.boxes(form.shape).values()]
        indptrs = [entries.indptr[first : last + 1] for first, last in spans]
        counts = [int(each[-1] - each[0]) for each in indptrs]

        def uploaded(host: Any, lengths: Sequence[int], *waits: Any) -> Tensor:
            own = placement if worker is not None else Placement.split(placement.workers, 0, lengths)
            tensor = blank(stream, Spec.fresh(checks.dtype(op_of(site), host.dtype), host.shape, own))
            transfer.upload(site, tensor, host, waits)
            return tensor

        indptr = uploaded(np.concatenate([each - each[0] for each in indptrs]), [*map(len, indptrs)])
        indices = uploaded(entries.indices, counts)
        self._order = None if entries.order is None else uploaded(entries.order, counts)
        """Where each entry is in the user's stored order, unless that is the same."""
        # The values come last, so that their token is the matrix's.
        pattern = [each.token for each in (indptr, indices, self._order) if each is not None]
        self._rows = Rows(indptr, indices, uploaded(entries.values, counts, *pattern, *after))
        self._form: Form = form
        self._placement = placement
        """Of its rows."""
        self._canonical = canonical
        """Whether the columns of every row strictly ascend."""
        columns = (entries.indices[each[0] : each[-1]] for each in indptrs)
        touched = ((int(each.min()), int(each.max()) + 1) if each.size else (0, 0) for each in columns)
        self._touched = PerWorker(zip(placement.workers, touched, strict=True))
        """The least column that a worker has an entry in, and the one after the greatest."""
        self._transposed: Transposed | None = None
        self._ended = ""

    @property
    def shape(self) -> tuple[int, int]:
        return self._form.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._rows.values.dtype

    @property
    def _stored(self) -> list[Tensor]:
        return [*self._rows, *(() if self._order is None else (self._order,))]


def usable(stream: Stream, op: str, role: str, value: Any) -> Sparse:
    if not isinstance(value, Sparse):
        hint = ". Upload it with ex.create_sp_mat first" if sparse_formats.is_scipy(value) else ""
        raise UsageError(f"{op}: {role} must be a SparseMatrix, got {type(value).__name__}{hint}")
    if value._ended:
        raise UsageError(f"{op}: {value!r} was ended by {value._ended}. Destroy it after its last use")
    if value._rows.values._stream is not stream:
        raise UsageError(f"{op}: {value!r} belongs to another executor. Read it there and upload it here")
    return value


def read(stream: Stream, site: str, matrix: Sparse, after: Any) -> Token[Any]:
    form, count = usable(stream, "read", "its argument", matrix)._form, len(matrix._placement.workers)
    after = checks.dependencies(stream, site, after)

    def assemble(arrays: list[Any]) -> Any:
        return sparse_formats.restored(
            form, _stacked(*(arrays[at : at + count] for at in range(0, len(arrays), count)))
        )

    def submit() -> Token[Any]:
        with stream.client.withdrawing():
            reads = [rank for each in matrix._stored for rank in transfer.exports(stream, site, each, after)]
            return joins.assembled(stream, site, reads, assemble)

    return stream.atomically(matrix._placement.workers, submit)


def _stacked(indptrs: Sequence[Any], *others: Sequence[Any]) -> Entries:
    starts = itertools.accumulate((each[-1] for each in indptrs[:-1]), initial=0)
    indptr = np.concatenate([indptrs[0][:1], *(a[1:] + b for a, b in zip(indptrs, starts, strict=True))])
    indices, values, *order = map(np.concatenate, others)
    return Entries(indptr, indices, values, order[0] if order else None)


def recover(stream: Stream, site: str, matrix: Sparse, after: Any) -> Token[None]:
    """Of the values alone. Kernels trust the indices, so ones that never arrived stay poisoned."""
    return memory.recover(stream, site, usable(stream, "recover", "its argument", matrix)._rows.values, after)


def destroy(stream: Stream, site: str, matrix: Any, after: Any) -> Token[None]:
    tensors = usable(stream, "destroy_sp_mat", "its argument", matrix)._stored
    after = checks.dependencies(stream, site, after)
    if matrix._transposed is not None:
        tensors += [*matrix._transposed.rows, matrix._transposed.order]
    tokens = [memory.destroy(stream, site, each, after) for each in tensors]
    matrix._ended = site
    return joins.together(stream, site, tokens)
