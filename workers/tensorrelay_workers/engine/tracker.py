"""Which op may use each buffer next, and which buffers are poisoned.

A buffer's phases form a queue in program order: one writer, or any number of readers, to a phase. An op
waits on each of its buffers separately, so one that is cancelled steps out of every queue at once and
holds nobody behind a dependency that was only its own.
"""

from collections.abc import Callable

from tensorrelay_workers.engine.op import ALONE, COVER, Op, Phase
from tensorrelay_workers.protocol.failure import Failure, earliest
from tensorrelay_workers.protocol.signature import READ, WRITE


class BufferQueue:
    __slots__ = ("first", "last", "orphaned", "poison")

    def __init__(self) -> None:
        self.first: Phase | None = None
        self.last: Phase | None = None
        self.poison: Failure | None = None
        self.orphaned = False
        """Whether no handle is left, so that the buffer goes when the queue is empty."""


class DependencyTracker:
    def __init__(
        self, grant: Callable[[Op], None], taint: Callable[[Op, Failure], None], free: Callable[[int], None]
    ) -> None:
        """`grant` hears of a phase that has come, `taint` of a failure that an op is going to read."""
        self.queues: dict[int, BufferQueue] = {}
        """Only buffers that are poisoned or have tracked ops."""
        self.orphans = 0
        """How many buffers go as soon as their ops are over."""
        self._grant = grant
        self._taint = taint
        self._free = free

    def enter(self, op: Op) -> None:
        for buffer, mode in op.claims().items():
            queue = self.queues.get(buffer) or self.queues.setdefault(buffer, BufferQueue())
            last = queue.last
            ahead = last.doom if last else queue.poison if queue.poison and queue.poison.urgent else None
            if last and last.mode == mode == READ:
                phase = last
            else:
                phase = queue.last = Phase(buffer, mode, None if mode & COVER else ahead)
                if last:
                    last.next = phase
                else:
                    queue.first = phase
            phase.ops[op.id] = op
            op.phases.append(phase)
            if phase is not queue.first:
                op.lacking += 1
            failure = queue.poison if phase is queue.first else ahead
            if failure and mode & READ:
                self._taint(op, failure)

    def leave(self, op: Op, failure: Failure | None) -> None:
        """The op is over, whether or not its phases had come."""
        for phase in op.phases:
            del phase.ops[op.id]
            if failure and phase.mode & WRITE:
                phase.failure = failure
                if failure.urgent:
                    self._foretell(phase, failure)
            if phase.mode == READ | ALONE:
                self._bridge(phase)
            self._advance(phase.buffer)
        op.phases.clear()

    def orphan(self, buffer: int) -> None:
        if buffer in self.queues:
            self.orphans += not self.queues[buffer].orphaned
            self.queues[buffer].orphaned = True
            self._advance(buffer)
        else:
            self._free(buffer)

    def _bridge(self, gone: Phase) -> None:
        """A call that ends before its phase has changed nothing, so it keeps no readers apart."""
        queue, after = self.queues[gone.buffer], gone.next
        before = queue.first
        if before is gone:
            return
        while before and before.next is not gone:
            before = before.next
        assert before is not None
        if after and before.mode == after.mode == READ:
            before.ops |= after.ops
            for op in after.ops.values():
                op.phases[op.phases.index(after)] = before
                if before is queue.first:
                    if queue.poison:
                        self._taint(op, queue.poison)
                    self._grant(op)
            after = after.next
        before.next = after
        if after is None:
            queue.last = before

    def _foretell(self, phase: Phase, failure: Failure) -> None:
        phase.doom = failure
        later = phase.next
        while later and not later.doom and not later.mode & COVER:
            later.doom = failure
            if later.mode & READ:
                for op in later.ops.values():
                    self._taint(op, failure)
            later = later.next

    def _advance(self, buffer: int) -> None:
        queue = self.queues[buffer]
        while (phase := queue.first) and not phase.ops:
            if phase.failure:
                queue.poison = earliest(queue.poison, phase.failure)
            elif phase.mode & COVER:
                queue.poison = None
            queue.first = phase.next
            if phase.next:
                for op in phase.next.ops.values():
                    if queue.poison and phase.next.mode & READ:
                        self._taint(op, queue.poison)
                    self._grant(op)
        if queue.first is None:
            queue.last = None
            if queue.orphaned or not queue.poison:
                del self.queues[buffer]
            if queue.orphaned:
                self.orphans -= 1
                self._free(buffer)
