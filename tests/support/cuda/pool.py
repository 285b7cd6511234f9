"""CUDA's stream-ordered pool of one process, on the least that its guide promises.

A block that has been freed serves a request of its size on its stream at once. Others can have its memory,
and the card can have it back, only after the stream has come to the free.
"""

from collections import defaultdict, deque

GRANULE = 1 << 16
"""The real pool grows by 32 MiB."""


class OrderedPool:
    def __init__(self, gpu):
        self.threshold = 0
        self.reserved = 0
        self.freed = deque()
        """Finalisers add to it, and so take no lock."""
        self.spares = defaultdict(list)
        """Addresses that hold no memory of the card's."""
        self._gpu = gpu
        self._used = 0
        self._pending = defaultdict(list)
        """By stream and size: the freed blocks, each with the point of its free."""

    @property
    def used(self):
        with self._gpu.lock:
            self._collect()
            return self._used

    def take(self, size, stream):
        gpu = self._gpu
        with gpu.lock:
            self._collect()
            if pending := self._pending[stream, size]:
                address, _ = pending.pop()
            else:
                wanted = max(_granules(self._settle() + size), self.reserved)
                if not gpu.reserve(wanted - self.reserved):
                    return None
                self.reserved, address = wanted, gpu.map(size)
            self._used += size
            return address

    def spare(self, size, stream):
        spares = self.spares[stream, size]
        return spares.pop() if spares else self._gpu.map(size)

    def trim(self, keep):
        with self._gpu.lock:
            self._collect()
            if self.reserved > keep:
                kept = min(_granules(max(self._settle(), keep)), self.reserved)
                self._gpu.reserve(kept - self.reserved)
                self.reserved = kept

    def _collect(self):
        while self.freed:
            address, size, stream = self.freed.popleft()
            self._used -= size
            self._pending[stream, size].append((address, self._gpu.point(stream)))

    def _settle(self):
        """Unmaps the blocks whose free has come. Gives the bytes that are in use, or may still be."""
        busy = self._used
        for key, pending in [*self._pending.items()]:
            for address, (queue, count) in pending:
                if queue.finished >= count:
                    self._gpu.device.unmap(address)
            pending[:] = [each for each in pending if each[1][0].finished < each[1][1]]
            busy += key[1] * len(pending)
            if not pending:
                del self._pending[key]
        return busy


def _granules(nbytes):
    return -(-nbytes // GRANULE) * GRANULE
