"""The plan for `totals`, which merges the partial states of a reduction or turns them into its answers."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay_workers.backends.base import Block, Launch, Plan
from tensorrelay_workers.backends.elementwise import NOTHING
from tensorrelay_workers.kernels import reduction as kernel
from tensorrelay_workers.kernels.render import Dialect
from tensorrelay_workers.protocol.fused import TOTAL_WORDS
from tensorrelay_workers.protocol.signature import Signature

_pack = struct.Struct("<3Qq2d").pack


def prepare(
    signature: Signature, dialect: Dialect, launcher: Callable[[Any, int], Callable[[bytes], None]]
) -> Plan:
    """`launcher` takes the loaded kernel and the number of totals."""
    op, layouts = signature.params["op"], [operand.layout for operand in signature.operands]
    assert all(layout.is_contiguous for layout in layouts)
    count, merges = layouts[0].size // TOTAL_WORDS[op], len(layouts) == 3
    if not count:
        return NOTHING

    def bind(programs: Sequence[Any]) -> Launch:
        run = launcher(programs[0], count)

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            first, *rest = (
                block.address + each.byte_offset for block, each in zip(blocks, layouts, strict=True)
            )
            run(_pack(first, *rest, count, 0, 0) if merges else _pack(first, 0, *rest, count, *scalars))

        return launch

    source = kernel.totals_source(op, "float64" if merges else layouts[-1].dtype, dialect)
    return Plan((source,), bind, recordable=True)
