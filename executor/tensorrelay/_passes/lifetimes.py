"""Frees a buffer once it has neither a handle nor a pending reader, and forgets results that nobody wants.

It launches nothing. The rules of fusion.py for the lock and for Ctrl-C hold here too.
"""

from collections import deque
from collections.abc import Callable, Iterable

from tensorrelay._passes.buffers import Buffer, Node


class Lifetimes:
    def __init__(
        self, pending: dict[Buffer, Node], give_back: Callable[[Buffer], None], wake: Callable[[], None]
    ) -> None:
        """`give_back` tells the workers to free a buffer, and `wake` asks for another sweep soon."""
        self.garbage: deque[Buffer] = deque()
        """Buffers whose last handle has ended, and mirrored ones that have lost any."""
        self.spent: deque[Node] = deque()
        """Nodes that are launched or unwanted, and still count as readers of their sources."""
        self.dropped: dict[Buffer, None] = {}
        """The buffers that only pending results keep alive."""
        self.dropped_bytes = 0
        self._pending = pending
        self._give_back = give_back
        self._wake = wake

    def sweep(self) -> None:
        """Empties the garbage. What that leaves `spent` may make more."""
        garbage = self.garbage
        while garbage:
            buffer = garbage[0]
            if buffer.handles:
                pass
            elif not buffer.readers:
                self._free(buffer)
            elif buffer.node is None and buffer not in self.dropped:
                self.dropped[buffer] = None
                self.dropped_bytes += buffer.nbytes
            if buffer.mirrors:
                self._unlink(buffer)
            del garbage[0]

    def recount(self, dropped: Iterable[Buffer]) -> None:
        """Says anew which buffers only pending results keep alive."""
        self.dropped = dict.fromkeys(dropped)
        self.dropped_bytes = sum(buffer.nbytes for buffer in self.dropped)

    def discard(self, buffer: Buffer) -> None:
        """Collects garbage that is neither pending nor read by anything that is."""
        if not buffer.handles:
            self._free(buffer)
        if buffer.mirrors:
            self._unlink(buffer)

    def _unlink(self, buffer: Buffer) -> None:
        for mirror in [mirror for mirror in buffer.mirrors if mirror in mirror.base[0].mirrors]:
            if not mirror.is_needed:
                for end, _ in mirror.copy, mirror.base:
                    for each in (*end.leaves, end):
                        each.mirrors = tuple(other for other in each.mirrors if other is not mirror)
                mirror.base[0].handles -= 1
                self.garbage.append(mirror.base[0])

    def release(self) -> None:
        spent = self.spent
        while spent:
            node = spent[0]
            for buffer, _ in node.sources:
                if buffer is not None:
                    buffer.readers.pop(node, None)
                    if buffer.parts is not None:
                        for part in buffer.parts.values():
                            part.readers.pop(node, None)
                    if buffer.readers or buffer.handles:
                        continue
                    if buffer.node is None:
                        self._free(buffer)
                    else:  # As `_free` would, for each intermediate of a kernel.
                        spent += (buffer.node,)
                        buffer.node, buffer.freed = None, True
                        del self._pending[buffer]
            del spent[0]

    def _free(self, buffer: Buffer) -> None:
        if buffer.node is not None:
            self.spent += (buffer.node,)
            buffer.node, buffer.freed = None, True
            del self._pending[buffer]
        elif not buffer.freed:
            parts = () if buffer.parts is None else [*buffer.parts.values()]
            if parts:
                self._wake()
            else:
                self._give_back(buffer)
            buffer.freed = True
            for part in parts:
                part.handles -= 1
            self.garbage += parts
            if buffer in self.dropped:
                self.dropped_bytes -= buffer.nbytes
                del self.dropped[buffer]
