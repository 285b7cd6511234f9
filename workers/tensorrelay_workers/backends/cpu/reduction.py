"""Plans for `reduce` and `softmax`. The loops are reduce.c and softmax.c; tiles.c explains the terms."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.backends import reduction
from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.cpu.team import WORKSPACE_BYTES, Team
from tensorrelay_workers.backends.reduction import Dim, Problem, size, words
from tensorrelay_workers.kernels import reduction as kernel
from tensorrelay_workers.kernels import render
from tensorrelay_workers.kernels.reduction import RUN, TOTAL_BYTES
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.signature import Signature

_MAX_LANES = 512
_ENOUGH_LANES = 128
_SHORT_ROW = 128
_TILE = RUN * _MAX_LANES
_SOFTMAX_TILE = 1 << 15
"""Values whose softmax takes one exponential each. They fit the second cache of a core."""
_VECTOR = 8
_CACHE_LINE = 64
_PIECE = 1 << 17
"""The fewest values that are worth a job."""
# The totals of pieces fill at most the first half of the first workspace. Tiles are in the second halves.
_JOBS = WORKSPACE_BYTES // 2 // (_MAX_LANES * TOTAL_BYTES)


def prepare(backend: Backend, signature: Signature, team: Team) -> Plan:
    return reduction.prepare(backend, signature, functools.partial(_plan, team))


class _Tiling(NamedTuple):
    """`struct args` from `values` to `folded`."""

    values: int
    blocks: int
    groups: int
    pieces: int
    length: int
    rows: int
    width: int
    depth: int
    height: int
    down: bool
    few: int
    folded: bool


def _tile(problem: Problem) -> tuple[_Tiling, bytes, Dim]:
    """The tiling, the rest of the struct, and the dim along which the inputs are read."""
    kept, reduced = list(problem.kept), list(problem.reduced)
    count, single = size(reduced), Dim(1, (1,) * problem.inputs + (0,))
    # A short row cannot fill the lanes, so it lies beside other rows of its output, or of other outputs.
    short = problem.along and reduced[0].extent <= _SHORT_ROW
    folded = short and len(reduced) > 1 and count > _SHORT_ROW
    columns = reduced if folded else kept if short or not problem.along else []
    column = columns.pop(0) if columns else single
    row = reduced.pop(0) if reduced else single
    down = problem.along and not folded
    turned, softmax = short and down, problem.formula.op == "softmax"
    tile = _SOFTMAX_TILE if softmax and not turned else _TILE
    width = min(column.extent, tile // max(row.extent, RUN) // _VECTOR * _VECTOR if turned else _MAX_LANES)
    few = _VECTOR // math.gcd(width, _VECTOR) if width * _VECTOR <= _ENOUGH_LANES else 1
    # With a cache line of lanes, a reduction reads a tile in order, which the processor can foresee.
    itemsize = DTYPES[problem.formula.nodes[-1].dtype].itemsize
    lanes = _ENOUGH_LANES if softmax else _CACHE_LINE // min(itemsize, 4)
    depth = min(max(lanes // width, few), max(row.extent // RUN, few), row.extent)
    depth = 1 << max(depth.bit_length() - 1, 0)
    height = tile // width
    if height < row.extent:
        height -= height % (RUN * depth)
    blocks = -(-column.extent // width)
    groups, rows = size(kept) * blocks, row.extent * size(reduced)
    # Pieces depend on the shape alone, so the number of threads never changes a result.
    pieces = max(min(_JOBS // groups, rows * width // _PIECE), 1)
    length = -(-rows // (pieces * height)) * height
    tiling = _Tiling(count, blocks, groups, pieces, length, rows, width, depth, height, down, few, folded)
    fields = [*tiling, len(kept), len(reduced), *words([row, column, *kept, *reduced])]
    return tiling, struct.pack(f"<{len(fields)}q", *fields), row if down else column


def _plan(team: Team, problem: Problem) -> Plan:
    tiling, geometry, inner = _tile(problem)
    softmax = problem.formula.op == "softmax"
    cost = size(problem.kept) * max(tiling.values, 1) * kernel.cost(problem.formula)
    costs = [cost] if tiling.pieces == 1 else [cost, cost if softmax else 1]

    def bind(programs: Sequence[Any]) -> Launch:
        runs = [
            (
                team.sharer(programs[0], work, min(team.parts(work), tiling.groups * tiling.pieces)),
                struct.pack("<Qq", team.workspace.address, stage) + geometry,
            )
            for stage, work in enumerate(costs)
        ]

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            operands = problem.operands(blocks, scalars)
            for run, rest in runs:
                run(operands + rest)

        return launch

    steps = tuple(step if abs(step) <= 1 else None for step in inner.strides[:-1])
    return Plan((kernel.source(problem.formula, render.C, _loops(steps, softmax)),), bind, recordable=True)


@functools.lru_cache(maxsize=256)
def _loops(steps: tuple[int | None, ...], softmax: bool) -> str:
    """`steps` are the inputs' strides along the inner dim, where the compiler gains by knowing them."""
    macros = {f"STEP_{at}(stride)": "stride" if step is None else step for at, step in enumerate(steps)}
    macros |= {"MAX_LANES": _MAX_LANES, "WORKSPACE_BYTES": WORKSPACE_BYTES}
    files = "tiles.c", "softmax.c" if softmax else "reduce.c"
    return "".join(f"#define {macro} {value}\n" for macro, value in macros.items()) + "".join(
        render.packaged_text(__package__, file) for file in files
    )
