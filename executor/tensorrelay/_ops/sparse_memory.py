"""Making, reading, mending and ending sparse matrices. One is a few dense tensors on each of its workers."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorrelay._core.driver import Driver
from tensorrelay._core.site import op_of
from tensorrelay._core.sparse import Part, Rows, SparseMatrix
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, joins, memory, sparse_formats, transfer
from tensorrelay._ops.sparse_formats import Entries, Form
from tensorrelay_workers.protocol.errors import UsageError

if TYPE_CHECKING:
    from tensorrelay._sharded.split import Split


def usable(driver: Driver, op: str, role: str, value: Any) -> SparseMatrix:
    if not isinstance(value, SparseMatrix):
        hint = ". Upload it with ex.create_sp_mat first" if sparse_formats.is_scipy(value) else ""
        raise UsageError(f"{op}: {role} must be a SparseMatrix, got {type(value).__name__}{hint}")
    if value._ended:
        raise UsageError(f"{op}: {value!r} was ended by {value._ended}. Destroy it after its last use")
    if value._driver is not driver:
        raise UsageError(f"{op}: {value!r} belongs to another executor. Read it there and upload it here")
    return value


def create(driver: Driver, site: str, matrix: Any, on: Any, after: Any) -> SparseMatrix:
    worker = checks.worker(driver, op_of(site), on)
    return distributed(driver, site, sparse_formats.by_rows(op_of(site), matrix), worker, after)


def distributed(
    driver: Driver, site: str, host: tuple[Form, Entries, bool], where: "int | Split", after: Any
) -> SparseMatrix:
    form, entries, canonical = host
    after = driver.dependencies(site, after)
    split = None if isinstance(where, int) else where
    workers = (where,) if isinstance(where, int) else where.workers
    bounds = (0, form.shape[0]) if split is None else split.bounds
    parts = [
        _part(driver, site, worker, _between(entries, *rows), canonical, after)
        for worker, rows in zip(workers, itertools.pairwise(bounds), strict=True)
    ]
    return SparseMatrix(driver, form, parts, split)


def _between(entries: Entries, first: int, last: int) -> Entries:
    indptr = entries.indptr[first : last + 1]
    span = slice(indptr[0], indptr[-1])
    rest = (None if each is None else each[span] for each in entries[1:])
    return Entries(indptr - indptr[0] if indptr[0] else indptr, *rest)  # type: ignore[arg-type]


def _part(
    driver: Driver, site: str, worker: int, entries: Entries, canonical: bool, after: list[Any]
) -> Part:
    indptr, indices = (memory.create(driver, site, each, on=worker) for each in entries[:2])
    order = None if entries.order is None else memory.create(driver, site, entries.order, on=worker)
    # The values come last, so that their token is the matrix's.
    pattern = [each.token for each in (indptr, indices, order) if each is not None]
    values = memory.create(driver, site, entries.values, on=worker, after=[*pattern, *after])
    columns = entries.indices
    touched = range(int(columns.min()), int(columns.max()) + 1) if columns.size else range(0)
    return Part(Rows(indptr, indices, values, canonical), order, touched)


def read(driver: Driver, site: str, matrix: SparseMatrix, after: Any) -> Token[Any]:
    form, parts = usable(driver, "read", "its argument", matrix)._form, matrix._parts
    after = driver.dependencies(site, after)
    width = len(parts[0].stored)

    def assemble(arrays: list[Any]) -> Any:
        by_part = [arrays[at : at + width] for at in range(0, len(arrays), width)]
        return sparse_formats.restored(form, _stacked(by_part))

    with driver.lock, driver.turn(site, *(part.rows.values for part in parts)):
        reads = [transfer.read(driver, site, each, after) for part in parts for each in part.stored]
        return joins.assembled(driver, site, reads, assemble)


def _stacked(parts: Sequence[Sequence[Any]]) -> Entries:
    indptrs, *others = zip(*parts, strict=True)
    starts = itertools.accumulate((each[-1] for each in indptrs[:-1]), initial=0)
    indptr = np.concatenate([indptrs[0][:1], *(a[1:] + b for a, b in zip(indptrs, starts, strict=True))])
    indices, values, *order = map(np.concatenate, others)
    return Entries(indptr, indices, values, order[0] if order else None)


def recover(driver: Driver, site: str, matrix: SparseMatrix, after: Any) -> Token[None]:
    """Of the values alone. Kernels trust the indices, so ones that never arrived stay spoiled."""
    parts, after = usable(driver, "recover", "its argument", matrix)._parts, driver.dependencies(site, after)
    return joins.together(
        driver, site, [memory.recover(driver, site, part.rows.values, after) for part in parts]
    )


def destroy(driver: Driver, site: str, matrix: Any, after: Any) -> Token[None]:
    parts = usable(driver, "destroy_sp_mat", "its argument", matrix)._parts
    after = driver.dependencies(site, after)
    tensors = [each for part in parts for each in part.stored]
    for part in parts:
        if part.transposed is not None:
            tensors += [*part.transposed.rows[:3], part.transposed.order]
    tokens = [memory.destroy(driver, site, each, after) for each in tensors]
    matrix._ended = site
    return joins.together(driver, site, tokens)
