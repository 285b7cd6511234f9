"""Plans for gathers and scatters. `backends/library/indexing.py` says what their operands are."""

import math
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends import index_check
from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.kernels import THREADS, Axes, words
from tensorrelay_workers.kernels.render import STORAGE
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import COMPLEXES, DTYPES, FLOATS, DType
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.signature import Signature

BATCH_PICKS = 1 << 21
"""Of a scatter. Its hash table has from two to four entries for each."""

_MOVE, _CLEAR, _ENTER = range(3)
_ENTRY_BYTES = 16
_WIDEST = 16


class _Walk:
    """The way through the rows, the table and the indices together, in units of up to 16 bytes."""

    def __init__(self, signature: Signature, function: str) -> None:
        table, rows, *indices = (operand.layout for operand in signature.operands)
        axis, is_batch = signature.params.get("axis", 0), signature.params["function"] != function
        self.places = [(2 + at, index.byte_offset) for at, index in enumerate(indices)]
        """For each index, the position of its block, and its first byte there."""
        if is_batch:  # One operand holds all of the indices, as its rows.
            (held,) = indices
            indices = [
                held._replace(
                    shape=held.shape[1:], strides=held.strides[1:], offset=held.offset + at * held.strides[0]
                )
                for at in range(held.shape[0])
            ]
            self.places = [(2, index.byte_offset) for index in indices]
        stop = axis + len(indices)
        self.picks = indices[0].shape
        if function == "take_along":
            of_table = (*table.strides[:axis], 0, *table.strides[stop:])
            before = behind = 0
        else:
            of_table = (*table.strides[:axis], *[0] * len(self.picks), *table.strides[stop:])
            before, behind = axis, len(table.shape) - stop
        numbers = Layout.dense("int64", self.picks).strides
        of_picks = [
            (*[0] * before, *each, *[0] * behind) for each in (numbers, *(x.strides for x in indices))
        ]
        axes = Axes.of(rows.shape, of_table, rows.strides, *of_picks)
        steps = table.strides[axis:stop]
        self.unit = 1 if function == "scatter_add" else _unit(axes, table, rows, steps)
        self.axes = _in_units(axes, self.unit)
        self.picks_alone = Axes.of(
            self.picks, *[(0,) * len(self.picks)] * 2, numbers, *(x.strides for x in indices)
        )
        self.outer = math.prod(rows.shape[:before])
        self.inner = math.prod(rows.shape[len(rows.shape) - behind :])
        """The elements of a row that lie before, and behind, the indexed axes."""
        self.indices = [
            words(index.itemsize, DTYPES[index.dtype].kind == "i", extent, step // self.unit)
            for index, extent, step in zip(indices, table.shape[axis:stop], steps, strict=True)
        ]
        may_repeat = function == "scatter" and not signature.params.get("distinct")
        self.has_rivals = may_repeat and any(rows.strides[before : len(rows.shape) - behind])
        """Whether two picks of one place may bring different rows."""


def _unit(axes: Axes, table: Layout, rows: Layout, steps: Shape) -> int:
    """How many neighbours can move as one."""
    if not axes.shape or [each[-1] for each in axes.strides] != [1, 1, *[0] * (len(axes.strides) - 2)]:
        return 1
    outer = (*axes.strides[0][:-1], *axes.strides[1][:-1])
    return math.gcd(_WIDEST // table.itemsize, axes.shape[-1], table.offset, rows.offset, *steps, *outer)


def _in_units(axes: Axes, unit: int) -> Axes:
    if unit == 1:
        return axes
    moved = tuple((*(step // unit for step in each[:-1]), 1) for each in axes.strides[:2])
    return Axes((*axes.shape[:-1], axes.shape[-1] // unit), moved + axes.strides[2:])


def _source(function: str, table: Layout, rows: Layout, walk: _Walk) -> KernelSource:
    if function != "scatter_add":
        nbytes = walk.unit * table.itemsize
        element = value = "Line<u64, 2>" if nbytes == _WIDEST else STORAGE[f"uint{8 * nbytes}"]
    elif table.dtype in COMPLEXES:
        element = value = f"Line<{STORAGE[DType.named(table.dtype).real]}, 2>"
    else:  # Unsigned sums wrap as signed ones do, and have the atomic instructions.
        element, value = (
            STORAGE[each.dtype if each.dtype in FLOATS else f"uint{8 * each.itemsize}"]
            for each in (table, rows)
        )
    modes = {"SCATTER": int(function == "scatter"), "ADD": int(function == "scatter_add")}
    modes |= {"PARTS": 2} if modes["ADD"] and table.dtype in COMPLEXES else {}
    return kernels.source(
        "indexing", {"ELEMENT": element, "VALUE": value, "INDICES": len(walk.indices), **modes}
    )


def through_indices(backend: Backend, device: Device, signature: Signature) -> Plan:
    plan = _unchecked(backend, device, signature)
    return (
        index_check.beside(backend, signature, plan, _waiting) if index_check.is_needed(signature) else plan
    )


def _waiting(start: index_check.Start, launch: Launch) -> Launch:
    """Within a replay or a collective, whose next kernel must not start after a bad index."""

    def checked(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
        start(blocks[index_check.FIRST_INDEX :])()
        launch(blocks, scalars)

    return checked


def _unchecked(backend: Backend, device: Device, signature: Signature) -> Plan:
    function = signature.params["function"].removeprefix("batch_")
    table, rows, *_ = (operand.layout for operand in signature.operands)
    walk = _Walk(signature, function)
    whole, picks_alone = walk.axes.pack(), walk.picks_alone.pack()

    def bind(programs: Sequence[Any]) -> Launch:
        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            count = scalars[0] if scalars else math.prod(walk.picks)
            if not (count and rows.size):
                return
            tensors = words(blocks[0].address + table.byte_offset, blocks[1].address + rows.byte_offset)
            pairs = zip(walk.places, walk.indices, strict=True)
            indices = b"".join(words(blocks[at].address + start) + rest for (at, start), rest in pairs)

            def run(
                phase: int, span: range, picks: range, axes: bytes, entries: int = 0, capacity: int = 0
            ) -> None:
                fields = words(entries, phase, span.start, len(span), capacity, picks.start, len(picks))
                device.launch(
                    programs[0], -(-len(span) // THREADS), THREADS, tensors + fields + indices + axes
                )

            everything = range(walk.outer * count * walk.inner // walk.unit)
            if not walk.has_rivals or count == 1:
                run(_MOVE, everything, range(count), whole)
                return
            capacity = 2 << (min(count, BATCH_PICKS) - 1).bit_length()
            with backend.scratch(capacity * _ENTRY_BYTES) as entries:
                for first in range(0, count, BATCH_PICKS):
                    picks, hashed = range(first, min(first + BATCH_PICKS, count)), (entries.address, capacity)
                    row = walk.inner // walk.unit
                    own = range(first * row, picks.stop * row) if walk.outer == 1 else everything
                    run(_CLEAR, range(capacity), picks, whole, *hashed)
                    run(_ENTER, picks, picks, picks_alone, *hashed)
                    run(_MOVE, own, picks, whole, *hashed)

        return launch

    return Plan((_source(function, table, rows, walk),), bind, recordable=True)
