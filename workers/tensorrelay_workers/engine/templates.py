"""A template as a worker keeps it, and the engine's way through one run of it."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import msgpack

from tensorrelay_workers.engine.op import Step
from tensorrelay_workers.protocol.messages import Instruction, Note
from tensorrelay_workers.protocol.template import FREE, Row


class Template:
    def __init__(self, rows: Sequence[Sequence[Any]], constants: Sequence[Any]) -> None:
        self.rows = [*map(Row._make, rows)]
        self.constants = tuple(constants)
        self.ops = [at for at, row in enumerate(self.rows) if row.offset != FREE]
        """The positions of the rows that are no notes."""
        self.offsets = [self.rows[at].offset for at in self.ops]
        self.runs = 0
        self.compiled: Any = None
        """The player's own."""


class Cursor:
    __slots__ = ("_values", "at", "first", "ids", "packed", "template")

    def __init__(self, template: Template, ids: Sequence[int], first: int, packed: bytes) -> None:
        self.template = template
        self.ids = ids
        self.first = first
        self.packed = packed
        """The scalars."""
        self.at = 0
        """The next row."""
        self._values: tuple[Any, ...] | None = None

    @property
    def values(self) -> Sequence[Any]:
        """The scalars, and then the constants."""
        if self._values is None:
            self._values = msgpack.unpackb(self.packed, use_list=False) + self.template.constants
        return self._values

    @property
    def ops_left(self) -> int:
        return len(self.template.ops) - bisect.bisect_left(self.template.ops, self.at)

    def op_ids(self, start: int, stop: int) -> list[int]:
        """Those of some rows."""
        ops, first = self.template.ops, self.first
        span = slice(bisect.bisect_left(ops, start), bisect.bisect_left(ops, stop))
        return [first + offset for offset in self.template.offsets[span]]

    def row_of(self, op_id: int) -> int:
        """The first whose op has that id or a later one."""
        template = self.template
        at = bisect.bisect_left(template.offsets, op_id - self.first)
        return template.ops[at] if at < len(template.ops) else len(template.rows)

    def expand(self, stop: int, step_of: Callable[[int], Step]) -> list[tuple[int, Instruction]]:
        """Moves on to a row, and gives the instructions that those before it stand for."""
        ids, values, instructions = self.ids, self.values, list[tuple[int, Instruction]]()
        for offset, form, slots, positions, site in self.template.rows[self.at : stop]:
            buffers = [ids[slot] for slot in slots]
            if offset == FREE:
                instructions.append((0, (Note.FREE.value, buffers, None, (), 0, 0)))
                continue
            op_id, args = self.first + offset, [values[at] for at in positions]
            instructions.append(
                (op_id, (form, buffers, [op_id, *args] if step_of(form).is_collective else args, (), 0, site))
            )
        self.at = stop
        return instructions


class Played(NamedTuple):
    stop: int
    """The first row that has not been done."""
    microseconds: float = 0
    plain: int = 0
    """How many rows from there on have to go one by one."""
    is_midway: bool = False
    """Whether that row is a collective's rank that has started, and must now be admitted and go on."""


class Player(Protocol):
    """Runs ops with no tracking, which is right while none is held and their buffers are sound."""

    def play(self, cursor: Cursor, limit: int, step_of: Callable[[int], Step]) -> Played:
        """Some of the rows from the cursor up to the limit."""

    def play_alone(self, step: Step, op_id: int, buffers: Sequence[int], scalars: Sequence[Any]) -> Played:
        """A rank of a small collective, as if it were the one row of a template."""
