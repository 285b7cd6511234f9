"""Keeps ops that pass a held one from taking the memory that program order would have left for it.

Without this a loop that fits its worker one iteration at a time could run out of memory, because later
iterations allocate while the first waits for a kernel or a peer and so frees nothing.
"""

import heapq
from collections.abc import Callable, Mapping
from itertools import takewhile

from tensorrelay_workers.engine.op import Op


class MemoryAdmission:
    def __init__(
        self,
        held: Mapping[int, Op],
        resident: Callable[[int], bool],
        memory: Callable[[int], tuple[int, float]],
    ) -> None:
        self.parked: list[int] = []
        """Ops that lack only memory, which earlier ops are going to use or to give back."""
        self.progress = 0
        """How many ops have ended that a parked one may have been waiting for."""
        self._held = held
        self._resident = resident
        self._memory = memory
        self._needs: dict[int, tuple[int, int]] = {}
        """For each buffer that a held op will allocate, in program order: that op, and the bytes."""
        self._total = 0
        self._ignored = 0
        """Ops up to this one have kept others waiting too long."""

    def reserve(self, op: Op) -> None:
        for buffer, nbytes in self._lacking(op).items():
            # What could never fit is going to fail, and takes nothing from anyone.
            if buffer not in self._needs and nbytes <= sum(self._memory(nbytes)):
                self._needs[buffer] = op.id, nbytes
                self._total += nbytes

    def release(self, op: Op) -> None:
        self.progress += self.is_awaited(op)
        for buffer in (*op.buffers, -op.id):
            if buffer in self._needs and self._needs[buffer][0] == op.id:
                self._total -= self._needs.pop(buffer)[1]

    def is_awaited(self, op: Op) -> bool:
        return bool(self.parked) and op.id < self.parked[0]

    def must_wait(self, op: Op, *, frees_pending: bool) -> bool:
        own = self._lacking(op)
        need = sum(own.values())
        if not need or (oldest := next(iter(self._held))) == op.id or oldest <= self._ignored:
            return False
        used, free = self._memory(self._total + need)
        # Earlier ops may take temporaries too, of sizes that are not known until they run.
        spare = free * 7 / 8 - used / 8
        if self._total + need <= spare or need > used + free:
            return False
        ahead = takewhile(lambda item: item[1][0] < op.id, self._needs.items())
        earlier = sum(nbytes for buffer, (_, nbytes) in ahead if buffer not in own)
        return earlier + need > spare if earlier else frees_pending and need > free

    def park(self, op: Op) -> None:
        heapq.heappush(self.parked, op.id)

    def unpark(self, *, frees_pending: bool) -> Op | None:
        """The oldest parked op, if it may go."""
        while self.parked and self.parked[0] not in self._held:
            heapq.heappop(self.parked)
        if self.parked and not self.must_wait(self._held[self.parked[0]], frees_pending=frees_pending):
            return self._held[heapq.heappop(self.parked)]
        return None

    def lose_patience(self) -> None:
        """What is held may be waiting for the user, who may be waiting for a parked op."""
        self._ignored = next(iter(self._held), 0)

    def _lacking(self, op: Op) -> dict[int, int]:
        sizes = zip(op.buffers, op.step.sizes, strict=True)
        lacking = {buffer: nbytes for buffer, nbytes in sizes if not self._resident(buffer)}
        return lacking | {-op.id: op.step.scratch} if op.step.scratch else lacking
