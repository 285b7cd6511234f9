"""A fixed ring of pinned memory, with a twin on the device, through which one direction's copies pass."""

import threading
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.cuda.device import Device

RING_BYTES = 32 << 20
MAX_SLOTS = 1024
"""Each holds an event, so small copies are bounded by count as well as by bytes."""
_ALIGNMENT = 256


class Slot:
    """One copy's stretch of a ring."""

    def __init__(self, start: int, pinned: NDArray[np.uint8], host: int, twin: int) -> None:
        self.start = start
        self.pinned = pinned
        self.host = host
        """The address of `pinned`."""
        self.twin = twin
        """The address of the same stretch on the device."""
        self.event: Any = None
        """Passed once the device is done with both. None when there is nothing more to wait for."""
        self.target: NDArray[np.uint8] | None = None
        """Where a download's bytes go after the event."""
        self._lock = threading.Lock()

    def finish(self) -> None:
        """Waits until the stretch may be reused. The op thread and any number of fences may race here."""
        with self._lock:
            if self.event is not None:
                self.event.synchronize()
                if self.target is not None:
                    self.target[:] = self.pinned
                self.event = self.target = None


class Ring:
    """Used by the op thread alone. It is made once, because pinning memory stalls the device."""

    def __init__(self, device: Device) -> None:
        cuda = device.cupy.cuda
        self.stream = cuda.Stream(non_blocking=True)
        self._twin = cuda.Memory(RING_BYTES)
        self._host = cuda.PinnedMemoryPointer(cuda.PinnedMemory(RING_BYTES), 0)
        self._pinned = np.frombuffer(self._host, np.uint8, RING_BYTES)
        self._slots: deque[Slot] = deque()
        self._head = 0

    def take(self, nbytes: int) -> Slot:
        """The next stretch. It waits for the oldest copies if they are in the way."""
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        if self._head + size > RING_BYTES:
            self._reclaim(RING_BYTES)
            self._head = 0
        start = self._head
        self._reclaim(start + size)
        if len(self._slots) >= MAX_SLOTS:
            self._retire_oldest()
        slot = Slot(
            start, self._pinned[start : start + nbytes], self._host.ptr + start, self._twin.ptr + start
        )
        self._slots.append(slot)
        self._head = start + size
        return slot

    def unfinished(self) -> tuple[Slot, ...]:
        while self._slots and self._slots[0].event is None:
            self._slots.popleft()
        return tuple(self._slots)

    def _reclaim(self, end: int) -> None:
        # Slots at or past the head are left from the lap before, so they are the oldest, in address order.
        while self._slots and self._head <= self._slots[0].start < end:
            self._retire_oldest()

    def _retire_oldest(self) -> None:
        self._slots[0].finish()
        self._slots.popleft()
