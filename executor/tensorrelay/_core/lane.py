"""The driver's end of one incarnation of a worker: what to send next, and the reports in order."""

from collections import deque
from typing import Any

from tensorrelay._core.transport import Peer
from tensorrelay_workers.protocol import messages
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Batch, Instruction, Message, Report

BYTES_A_UNIT = 8 << 10
"""Work is weighed in units: one for an op, and one more for this much host data that it carries."""
BATCH = 2048
WINDOW = 8192
"""Units sent to a worker that it has not looked at yet. The rest waits here."""
LIMIT = 32768
"""Units of runnable work in flight to one worker."""


class Lane:
    def __init__(self, index: int, origin: int) -> None:
        self.index = index
        self.origin = origin
        self.peer: Peer | None = None
        self.starting = False
        self.lost: Failure | None = None
        self.unreachable = 0
        """Calls that have failed since the last one that did not."""

        self.queue: list[Instruction] = []
        self.controls: list[tuple[int, int, int, Any]] = []
        self.wanted: list[tuple[int, int, int, Any]] = []
        """Controls that go with the next batch but are not worth one of their own."""
        self.last_op = 0
        self.last_sent = 0
        self.owes_ack = False

        # Running totals, in units.
        self.submitted = 0
        self.settled = 0
        self.admitted = 0
        self.seal_at = BATCH
        self._sent = 0

        self._sealed: deque[tuple[list[Instruction], int, int]] = deque()
        self._marks: deque[tuple[int, int]] = deque()
        """For each batch in the window, the totals of instructions and of units at its end."""
        self._instructions = 0
        self._seq = 0
        self._acked = 0
        self._reports: dict[int, Report] = {}

    def seal(self) -> None:
        self._sealed.append((self.queue, self.submitted, self.last_op))
        self.queue = []
        self.seal_at = self.submitted + BATCH

    def next_batch(self) -> tuple[int, Message] | None:
        """A new call makes the worker answer the one before, so with two open, batches grow with load."""
        open_calls = self._seq - self._acked
        if open_calls >= 2:
            return None
        instructions: list[Instruction] = []
        if (self._sealed or self.queue) and self._sent - self.admitted < WINDOW:
            if not self._sealed:
                self.seal()
            instructions, self._sent, self.last_sent = self._sealed.popleft()
            self._instructions += len(instructions)
            self._marks.append((self._instructions, self._sent))
        elif not self.controls and (open_calls or not (self.owes_ack or self.submitted > self.settled)):
            return None
        filling = self._sent - self.admitted >= WINDOW // 2
        batch = Batch(self._seq, self._acked, filling, self.controls + self.wanted, instructions)
        self.controls, self.wanted, self.owes_ack = [], [], False
        self._seq += 1
        return batch.seq, messages.encode(batch)

    def receive(self, seq: int, message: Message | None) -> list[Report]:
        """Gives the reports that are now due, in order."""
        if message is not None and seq >= self._acked:
            self._reports[seq] = messages.decode(Report, message)
        due = []
        while self._acked in self._reports:
            due.append(self._reports.pop(self._acked))
            self._acked += 1
            while self._marks and self._marks[0][0] <= due[-1].admitted:
                self.admitted = self._marks.popleft()[1]
        return due

    def discard(self) -> None:
        """Lets go of host data that will never be sent. Old handles keep a lost lane alive."""
        self.queue, self.controls = [], []
        self._sealed.clear()
        self._reports.clear()
