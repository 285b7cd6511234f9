"""The driver's end of one incarnation of a worker: what to send next."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from tensorrelay._client.downlink import Downlink
from tensorrelay._client.transport import Peer
from tensorrelay_workers.protocol import messages
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Batch, Encoded, Note

BYTES_A_UNIT = 8 << 10
"""Work is weighed in units: one for an op, and one more for this much host data that it carries."""
BATCH = 2048
WINDOW = 8192
"""Units sent to a worker that it has not looked at yet. The rest waits here."""


class CommandQueue:
    def __init__(self, index: int, incarnation: int) -> None:
        self.index = index
        self.bit = 1 << index
        self.incarnation = incarnation
        """Also the origin of the failure that its loss would be."""
        self.peer: Peer | None = None
        self.starting = False
        self.lost: Failure | None = None
        self.link: Downlink | None = None
        """While the worker is up."""

        self._attachments: list[Any] = []
        self.pack = messages.packer(self._attachments)
        self.entries: list[Any] = []
        """Op ids and packed instructions, alternating. Tuples would keep the garbage collector busy."""
        self.controls: list[tuple[int, int, int, Any]] = []
        self.introduced = 0
        """How many changes of its peers' addresses the worker knows of."""
        self.starved = 0, 0
        """The op last reported to be waiting for memory, and how many times in a row."""
        self.last_op = 0
        self.last_sent = 0
        self.unsent: tuple[int, Encoded] | None = None
        """A batch that has been cut, until the link is sure to have it."""
        # Running totals, in units.
        self.submitted = 0
        self.settled = 0
        self.admitted = 0
        self.seal_at = BATCH
        self._sent = 0

        self._sealed: deque[tuple[list[Any], list[Any], int, int]] = deque()
        self._marks: deque[tuple[int, int]] = deque()
        """For each batch in the window, the totals of instructions and of units at its end."""
        self._instructions = 0
        self._seq = 0

    def note(self, kind: Note, ids: Sequence[int], value: Any = None) -> None:
        self.entries += 0, self.pack((kind.value, ids, value, (), 0, 0))

    def seal(self) -> None:
        # No call in here, so that Ctrl-C cannot leave an instruction in two places.
        self._sealed += ((self.entries, self._attachments[:], self.submitted, self.last_op),)
        self.entries = []
        del self._attachments[:]
        self.seal_at = self.submitted + BATCH

    def count_unsent(self) -> int:
        """The ops that wait here. It needs no lock."""
        # The open batch may be sealed between these two looks.
        filling = self.entries
        batches = [filling, *(batch[0] for batch in self._sealed.copy() if batch[0] is not filling)]
        return sum(messages.count_ops(entries[::2]) for entries in batches)

    def next_batch(self) -> tuple[int, Encoded] | None:
        """With its number. Controls go even while the window is full."""
        if not (self.entries or self._sealed or self.controls):
            return None
        entries: list[Any] = []
        attachments: list[Any] = []
        sent, last_sent = self._sent, self.last_sent
        if (self._sealed or self.entries) and self._sent - self.admitted < WINDOW:
            if not self._sealed:
                self.seal()
            entries, attachments, sent, last_sent = self._sealed[0]
        elif not self.controls:
            return None
        op_ids, filling = entries[::2], sent - self.admitted >= WINDOW // 2
        batch = Batch(filling, self.controls, op_ids, entries[1::2])
        message, count = messages.encode_batch(batch, attachments[:]), self._instructions + len(op_ids)
        # No call from here on, so that Ctrl-C finds the batch either still queued or in `unsent`.
        if entries:
            del self._sealed[0]
            self._marks += ((count, sent),)
        self._instructions, self._sent, self.last_sent = count, sent, last_sent
        self.controls = []
        self.unsent = self._seq, message
        self._seq += 1
        return self.unsent

    def admit(self, instructions: int) -> None:
        """The worker has looked at this many, which makes room in the window."""
        marks = self._marks
        while marks and marks[0][0] <= instructions:
            self.admitted = marks[0][1]
            del marks[0]

    def discard(self) -> None:
        """Lets go of host data that will never be sent. Old handles keep a lost queue alive."""
        self.entries, self.controls, self.unsent = [], [], None
        self._attachments.clear()
        self._sealed.clear()
        if self.link is not None:
            self.link.close()
            self.link = None
