"""Keeps ops that pass a held one from taking the memory that program order would have left for it.

Without this a loop that fits its worker one iteration at a time could run out of memory, because later
iterations allocate while the first waits for a kernel or a peer and so frees nothing.

Where buffers can be spilled, what an op cannot have is only the memory that waiting ranks have pinned. It
waits for earlier ranks, and later ones leave it enough. Such waits lead only to earlier ops, and so end,
unless one of those waits on the user. A wait that lasts first loses its margins, and is given up only if the
driver says that this may be so.
"""

import heapq
import sys
from collections.abc import Mapping
from itertools import takewhile

from tensorrelay_workers.engine.op import Op
from tensorrelay_workers.engine.roles import Actions
from tensorrelay_workers.protocol.errors import OutOfMemoryError


class CrowdedError(OutOfMemoryError):
    """An op has found no room, and would have but for what other ops have pinned. It has written nothing."""


class MemoryAdmission:
    def __init__(self, held: Mapping[int, Op], actions: Actions) -> None:
        self.parked: list[int] = []
        """Ops that lack only memory, which earlier ops are going to use or to give back."""
        self.progress = 0
        """How many ops have ended that a parked one may have been waiting for."""
        self._held = held
        self._resident = actions.resident
        self._memory = actions.memory
        self._can_spill = actions.can_spill
        self._has_spilled = actions.has_spilled
        self._pinning: dict[int, Op] = {}
        """Ranks that have started and ops that have asked for credit. Neither can wait for memory."""
        self._overdue: set[int] = set()
        """Those of them that have kept others waiting too long."""
        self._needs: dict[int, tuple[int, int]] = {}
        """For each buffer that a held op will allocate, in program order: that op, and the bytes."""
        self._total = 0
        self._ignored = 0
        """Ops up to this one have kept others waiting too long."""
        self._abandoned = 0
        """Ops up to this one may be waiting on the user."""
        self._crowded: dict[int, set[int]] = {}
        """Ops whose temporaries have not fitted, with the pins that were in their way."""

    def reserve(self, op: Op) -> None:
        for buffer, nbytes in self._lacking(op).items():
            # What could never fit is going to fail, and takes nothing from anyone.
            if buffer not in self._needs and nbytes <= sum(self._memory(nbytes)):
                self._needs[buffer] = op.id, nbytes
                self._total += nbytes

    def pin(self, op: Op) -> None:
        if self._can_spill:
            self._pinning[op.id] = op

    def release(self, op: Op) -> None:
        self._pinning.pop(op.id, None)
        self._crowded.pop(op.id, None)
        self.progress += self.is_awaited(op)
        for buffer in (*op.buffers, -op.id):
            if buffer in self._needs and self._needs[buffer][0] == op.id:
                self._total -= self._needs.pop(buffer)[1]

    def is_awaited(self, op: Op) -> bool:
        return bool(self.parked) and op.id < self.parked[0]

    def must_wait(self, op: Op, *, frees_pending: bool) -> bool:
        if self._crowded and self._awaits_pins(op):
            return True
        if (oldest := next(iter(self._held))) == op.id:
            return False
        is_patient = oldest > self._ignored
        own = self._lacking(op)
        need = sum(own.values())
        if self._can_spill and self._is_crowded(op, need, is_patient=is_patient):
            return True
        if not (need and is_patient):
            return False
        used, free = self._memory(self._total + need)
        # Earlier ops may take temporaries too, of sizes that are not known until they run.
        spare = free * 7 / 8 - used / 8
        if self._total + need <= spare or need > used + free:
            return False
        ahead = takewhile(lambda item: item[1][0] < op.id, self._needs.items())
        earlier = sum(nbytes for buffer, (_, nbytes) in ahead if buffer not in own)
        return earlier + need > spare if earlier else frees_pending and need > free

    def _is_crowded(self, op: Op, need: int, *, is_patient: bool) -> bool:
        """Whether pinned memory would leave too little for the op, or with its own pin for an earlier one."""
        pins = op.step.is_collective or op.step.metered
        # A stream of ranks would keep an op that waits for pins from ever finding none.
        if pins and any(op.id > max({other, *own}) for other, own in self._crowded.items()):
            return True
        wanted, has_spilled = self._total + need + op.step.arena, self._has_spilled()
        if not (pins or (need and self._pinning)) or not (wanted or has_spilled):
            return False
        used, free = self._memory(sys.maxsize if has_spilled else wanted)
        if not has_spilled and wanted <= free * 7 / 8 - used / 8:
            return False
        capacity, together = used + free, _footprint(op)
        # What could never fit is going to fail.
        could_fit = sum(together.values()) <= capacity
        for other in self._pinning.values():
            together |= _footprint(other)

        def yields_to(other: int, nbytes: int, *, is_overdue: bool) -> bool:
            if not is_overdue:  # An eighth is left for temporaries.
                return nbytes > capacity * 7 / 8
            return nbytes > capacity and could_fit and other > self._abandoned

        nbytes, earlier_pins = sum(together.values()), (each for each in self._pinning if each < op.id)
        if any(yields_to(each, nbytes, is_overdue=each in self._overdue) for each in earlier_pins):
            return True
        earlier = takewhile(lambda other: other.id < op.id, self._held.values())
        return pins and any(
            yields_to(other.id, sum((together | _footprint(other)).values()), is_overdue=not is_patient)
            for other in earlier
            if other.id not in self._pinning
        )

    def crowd_out(self, op: Op) -> bool:
        """The op has raised CrowdedError. Says whether it is to wait, and try again once a pin has gone."""
        self._crowded[op.id] = set(self._pinning)
        return self._awaits_pins(op)

    def _awaits_pins(self, op: Op) -> bool:
        pins = self._crowded.get(op.id, set())
        # A later rank's peers may be waiting for this very op.
        return pins <= self._pinning.keys() and any(
            each not in self._overdue or self._abandoned < each < op.id for each in pins
        )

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
        """From here on, a parked op waits for what is held now only if it cannot fit otherwise."""
        self._ignored, self._overdue = next(iter(self._held), 0), set(self._pinning)

    def give_up(self) -> None:
        """What is held may be waiting on the user, who may be waiting for a parked op."""
        self._abandoned = max(self._held, default=0)

    def _lacking(self, op: Op) -> dict[int, int]:
        sizes = zip(op.buffers, op.step.sizes, strict=True)
        lacking = {buffer: nbytes for buffer, nbytes in sizes if not self._resident(buffer)}
        return lacking | {-op.id: op.step.scratch} if op.step.scratch else lacking


def _footprint(op: Op) -> dict[int, int]:
    """The bytes of each buffer that it needs on the device."""
    return dict(zip(op.buffers, op.step.sizes, strict=True)) | {-op.id: op.step.scratch + op.step.arena}
