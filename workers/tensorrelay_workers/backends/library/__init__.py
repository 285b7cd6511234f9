"""The ops that NumPy and CuPy already do well, in one table for every back end.

A signature's params are `function`, which names a row, and that function's keywords. It is called with the
back end's `Library`, an array for each operand, and the scalars. No operand is 0-d.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorrelay_workers.backends.base import Block, Launch, Plan
from tensorrelay_workers.backends.library import fourier, indexing, masking, matrices, ordering, selection
from tensorrelay_workers.backends.library.base import Library
from tensorrelay_workers.backends.staging import with_staging
from tensorrelay_workers.protocol.signature import Signature


class Row(NamedTuple):
    function: Callable[..., None]
    bits: tuple[str, ...] = ()
    """The roles that it gets as unsigned integers, which either library can move whatever the dtype."""
    effort: float = 1
    """Its time for each byte, in copies."""
    has_kernel: bool = False
    """Whether a GPU runs a kernel of our own in its place, so that the function is for NumPy alone."""


TABLE = {
    "gather": Row(indexing.gather, ("x", "out"), 4, has_kernel=True),
    "take_along": Row(indexing.take_along, ("x", "out"), 8, has_kernel=True),
    "scatter": Row(indexing.scatter, ("x", "values"), 8, has_kernel=True),
    "scatter_add": Row(indexing.scatter_add, (), 2, has_kernel=True),
    "batch_gather": Row(partial(indexing.batch, indexing.gather), ("x", "out"), 4, has_kernel=True),
    "batch_scatter": Row(partial(indexing.batch, indexing.scatter), ("x", "values"), 8, has_kernel=True),
    "batch_scatter_add": Row(partial(indexing.batch, indexing.scatter_add), (), 2, has_kernel=True),
    "bincount": Row(indexing.bincount, (), 2),
    "nonnegative": Row(indexing.nonnegative),
    "alike": Row(indexing.alike, ("x",), 0),
    "count": Row(masking.count),
    "positions": Row(masking.positions),
    "mask_read": Row(masking.compress, ("x", "out"), 2),
    "mask_write": Row(masking.expand, ("x", "values"), 2),
    "scan": Row(ordering.scan, (), 3),
    "searchsorted": Row(ordering.searchsorted, (), 20),
    "select": Row(selection.select, (), 5),
    "guess": Row(selection.guess, (), 5),
    "sort_near": Row(selection.sort_near, (), 2),
    "sample": Row(selection.sample, (), 10),
    "narrow": Row(selection.narrow),
    "sort": Row(ordering.sort, ("x", "out"), 20),
    "argsort": Row(ordering.argsort, ("x",), 40),
    "linalg": Row(matrices.linalg, (), 100),
    "solve_triangular": Row(matrices.solve_triangular, (), 20),
    "compress": Row(matrices.compress, (), 40),
    "expand": Row(matrices.expand, (), 10),
    "transform": Row(fourier.transform, (), 3),
}


def blocks_on_a_gpu(signature: Signature) -> bool:
    """CuPy may compile, or wait for the stream, in a call of any size. A check of indices waits too."""
    is_checked = any(label is not None for label in signature.params.get("labels", ()))
    return is_checked or not TABLE[signature.params["function"]].has_kernel


def cost(signature: Signature) -> float:
    """A guess in microseconds. Even a small op makes a dozen calls."""
    nbytes = sum(operand.layout.nbytes for operand in signature.operands)
    return 100 + TABLE[signature.params["function"]].effort * nbytes / 5_000


def prepare(library: Library, signature: Signature) -> Plan:
    # A sort has a whole line in its temporaries before it writes that line.
    in_place = ("x",) if signature.params["function"] == "sort" else ()
    return with_staging(library.backend, signature, lambda safe: _plan(library, safe), in_place=in_place)


def _plan(library: Library, signature: Signature) -> Plan:
    params = dict(signature.params)
    name = params.pop("function")
    row, backend = TABLE[name], library.backend
    layouts = [each.layout.bits if each.role in row.bits else each.layout for each in signature.operands]

    def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
        with backend.user_code(), np.errstate(all="ignore"):
            pairs = zip(blocks, layouts, strict=True)
            arrays = [backend.array(block, layout, writable=True) for block, layout in pairs]
            row.function(library, *arrays, *scalars, **params)

    def bind(programs: Sequence[Any]) -> Launch:
        library.adopt(name, programs)
        return launch

    return Plan(library.kernels(name), bind)
