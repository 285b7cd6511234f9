"""The writing end of the way to one neighbour. It never blocks: what does not fit waits in private memory."""

import functools
import os
import struct
from collections import deque

from tensorrelay_workers.comm.ring import ALIGNMENT, NARROW, NOTICE, Door, Ring
from tensorrelay_workers.protocol.collective import Wire
from tensorrelay_workers.protocol.messages import Message

_PADDING = bytes(ALIGNMENT)
_count = struct.Struct("=32xq").unpack_from


@functools.lru_cache(64)
def _head(payloads: int) -> struct.Struct:
    return struct.Struct(f"={5 + 2 * payloads}q")


class Writer:
    """A message starts with 64-bit words: its collective, sender, tag, step and number of payloads, and then
    each payload's item and size. The payloads follow, each at an aligned place."""

    def __init__(self, own: Door, door: Door) -> None:
        """Raises OSError if the inbox cannot be opened, or memory is short."""
        self.backlog: deque[tuple[Ring, memoryview, int]] = deque()
        """What is left of each message, and its whole length."""
        self.wide: Ring | None = None
        """While it has its memory."""
        self._pid = own.pid
        self._bell = self._memory = -1
        try:
            self._bell = door.open(door.bell, os.O_WRONLY | os.O_NONBLOCK)
            self._memory = door.open(door.memory, os.O_RDWR)
            Ring.reserve(self._memory, 2 * own.number)
            self._narrow = Ring(self._memory, 2 * own.number)
        except OSError:
            self.close()
            raise
        self._rested: Ring | None = None

    def send(self, message: Message) -> bool:
        """False if it is for the wide ring, and that has no memory. BrokenPipeError tells of a death."""
        collective, sender, (tag, step), items, payloads = message
        form = _head(len(payloads))
        words, length = [collective, sender, tag, step, len(payloads)], form.size
        for at, payload in enumerate(payloads):
            words += items[at], len(payload)
            length += -length % ALIGNMENT + len(payload)
        ring = self._narrow if length <= NARROW // 4 else self.wide
        if ring is None:
            return False
        if self.backlog:
            self.flush()
        # The reader may sit on its last frame, and on a gap as long before it, at the ring's end.
        # The two must leave room for a piece of the next.
        if not self.backlog and length <= ring.capacity // 3 and (position := ring.place(length)) is not None:
            data, start = ring.data, position % ring.capacity
            form.pack_into(data, start, *words)
            at = start + form.size
            for payload in payloads:
                start = at + -at % ALIGNMENT
                at = start + len(payload)
                data[start:at] = payload
            if self._announce(ring, position, length, length):
                return True
        pieces, at = [form.pack(*words)], form.size
        for payload in payloads:
            pieces += _PADDING[: -at % ALIGNMENT], payload
            at += -at % ALIGNMENT + len(payload)
        self.backlog.append((ring, memoryview(b"".join(pieces)), length))
        self.flush()
        return True

    def flush(self) -> bool:
        """Writes as much of the backlog as fits, and says whether that was anything."""
        backlog, moved = self.backlog, False
        while backlog:
            ring, rest, whole = backlog[0]
            length = min(len(rest), ring.capacity // 4)
            if (position := ring.place(length)) is None:
                break
            start = position % ring.capacity
            ring.data[start : start + length] = rest[:length]
            if not self._announce(ring, position, length, whole):
                break
            moved = True
            if length < len(rest):
                backlog[0] = ring, rest[length:], whole
            else:
                backlog.popleft()
        return moved

    def wire(self) -> Wire:
        return self._narrow.wire(self._bell)

    def widen(self) -> None:
        """Raises OSError if memory is short."""
        number = self._narrow.number + 1
        Ring.reserve(self._memory, number)
        self.wide = self._rested or Ring(self._memory, number)

    def narrow(self) -> bool:
        """Gives up the wide ring's memory, unless it is in use."""
        if (ring := self.wide) is not None and not self.backlog and ring.taken[0] == ring.written[0]:
            ring.release(for_good=False)
            self.wide, self._rested = None, ring
        return self.wide is None

    def close(self) -> None:
        for descriptor in (self._bell, self._memory):
            if descriptor >= 0:
                os.close(descriptor)

    def _announce(self, ring: Ring, position: int, length: int, whole: int) -> bool:
        try:
            # So short a write is atomic, however many neighbours ring at once.
            os.write(self._bell, NOTICE.pack(ring.number, self._pid, position, length, whole))
        except BlockingIOError:
            return False
        ring.written[0] = position + length
        return True


def parse(frame: memoryview, *, lend: bool) -> Message:
    """With `lend`, the payloads are views of the frame."""
    form = _head(_count(frame)[0])
    words, at = form.unpack_from(frame), form.size
    payloads = []
    for size in words[6::2]:
        start = at + -at % ALIGNMENT
        at = start + size
        payloads.append(frame[start:at] if lend else frame[start:at].tobytes())
    return Message(words[0], words[1], words[2:4], words[5::2], payloads)
