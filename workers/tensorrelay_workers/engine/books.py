"""Whose turn it is at each buffer, and which buffers are spoiled.

A buffer's turns form a line in program order: one writer, or any number of readers, to a turn. An op
waits on each of its buffers separately, so one that is cancelled steps out of every line at once and
holds nobody behind a dependency that was only its own.
"""

from collections.abc import Callable

from tensorrelay_workers.engine.op import ALONE, COVER, Op, Turn
from tensorrelay_workers.protocol.failure import Failure, earliest
from tensorrelay_workers.protocol.signature import READ, WRITE


class Line:
    __slots__ = ("first", "last", "orphaned", "spoiled")

    def __init__(self) -> None:
        self.first: Turn | None = None
        self.last: Turn | None = None
        self.spoiled: Failure | None = None
        self.orphaned = False
        """Whether no handle is left, so that the buffer goes when the line is empty."""


class Books:
    def __init__(
        self, grant: Callable[[Op], None], taint: Callable[[Op, Failure], None], free: Callable[[int], None]
    ) -> None:
        """`grant` hears of a turn that has come, `taint` of a failure that an op is going to read."""
        self.lines: dict[int, Line] = {}
        """Only buffers that are spoiled or have ops on the books."""
        self.orphans = 0
        """How many buffers go as soon as their ops are over."""
        self._grant = grant
        self._taint = taint
        self._free = free

    def enter(self, op: Op) -> None:
        for buffer, mode in op.claims().items():
            line = self.lines.get(buffer) or self.lines.setdefault(buffer, Line())
            last = line.last
            ahead = last.doom if last else line.spoiled if line.spoiled and line.spoiled.urgent else None
            if last and last.mode == mode == READ:
                turn = last
            else:
                turn = line.last = Turn(buffer, mode, None if mode & COVER else ahead)
                if last:
                    last.next = turn
                else:
                    line.first = turn
            turn.ops[op.id] = op
            op.turns.append(turn)
            if turn is not line.first:
                op.lacking += 1
            failure = line.spoiled if turn is line.first else ahead
            if failure and mode & READ:
                self._taint(op, failure)

    def leave(self, op: Op, failure: Failure | None) -> None:
        """The op is over, whether or not its turns had come."""
        for turn in op.turns:
            del turn.ops[op.id]
            if failure and turn.mode & WRITE:
                turn.failure = failure
                if failure.urgent:
                    self._foretell(turn, failure)
            if turn.mode == READ | ALONE:
                self._bridge(turn)
            self._advance(turn.buffer)
        op.turns.clear()

    def orphan(self, buffer: int) -> None:
        if buffer in self.lines:
            self.orphans += not self.lines[buffer].orphaned
            self.lines[buffer].orphaned = True
            self._advance(buffer)
        else:
            self._free(buffer)

    def _bridge(self, gone: Turn) -> None:
        """A call that ends before its turn has changed nothing, so it keeps no readers apart."""
        line, after = self.lines[gone.buffer], gone.next
        before = line.first
        if before is gone:
            return
        while before and before.next is not gone:
            before = before.next
        assert before is not None
        if after and before.mode == after.mode == READ:
            before.ops |= after.ops
            for op in after.ops.values():
                op.turns[op.turns.index(after)] = before
                if before is line.first:
                    if line.spoiled:
                        self._taint(op, line.spoiled)
                    self._grant(op)
            after = after.next
        before.next = after
        if after is None:
            line.last = before

    def _foretell(self, turn: Turn, failure: Failure) -> None:
        turn.doom = failure
        later = turn.next
        while later and not later.doom and not later.mode & COVER:
            later.doom = failure
            if later.mode & READ:
                for op in later.ops.values():
                    self._taint(op, failure)
            later = later.next

    def _advance(self, buffer: int) -> None:
        line = self.lines[buffer]
        while (turn := line.first) and not turn.ops:
            if turn.failure:
                line.spoiled = earliest(line.spoiled, turn.failure)
            elif turn.mode & COVER:
                line.spoiled = None
            line.first = turn.next
            if turn.next:
                for op in turn.next.ops.values():
                    if line.spoiled and turn.next.mode & READ:
                        self._taint(op, line.spoiled)
                    self._grant(op)
        if line.first is None:
            line.last = None
            if line.orphaned or not line.spoiled:
                del self.lines[buffer]
            if line.orphaned:
                self.orphans -= 1
                self._free(buffer)
