"""Moves the buffers that are needed last off a full device, and brings them back."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from typing import Protocol

from tensorrelay_workers.backends.base import Backend, Block, Copy
from tensorrelay_workers.backends.cpu import memory as host_memory
from tensorrelay_workers.engine.admission import CrowdedError
from tensorrelay_workers.memory.disk import SpillFile
from tensorrelay_workers.protocol.errors import OutOfMemoryError

HORIZON = 2048
"""How many operands of the coming ops it looks at."""
HOST_SHARE = 0.25
"""Of the host memory that is free or that the worker has for spilling already."""
SETTLED_USES = 64
"""A buffer that is read this often with no eviction between loses its copy, and so the slow path."""
_TINY = 64
"""A buffer that would make up less than this fraction of what lacks goes only after all larger ones."""


class Users(Protocol):
    """What keeps blocks where they are."""

    def pinned(self) -> Collection[int]:
        """The buffers of the ops that are under way."""

    def pinned_by_others(self) -> int:
        """The bytes that ranks hold which are not those of the op that has the back end."""

    def is_lent(self, buffer: int, block: Block) -> bool:
        """Whether the user's code has kept an array over it."""

    def unrecord_idle(self) -> bool:
        """Releases the recordings of graphs that are not being replayed. Says whether there were any."""


class Spiller:
    """A buffer is in `blocks`, in `copies`, or in both `copies` and `clean`.

    Ops look in `blocks` first, and come here only for what they miss. So they pay nothing while all fits, and
    every write to a buffer that has a copy is seen. It is used by whichever thread has the back end.
    """

    def __init__(self, backend: Backend, blocks: dict[int, Block], users: Users, folder: str | None) -> None:
        self.copies: dict[int, Copy] = {}
        self.clean: dict[int, Block] = {}
        """The blocks that equal their copies, and so can leave without a write."""
        self.spilled_bytes = 0
        self.host = backend.host_memory()
        self.file = None if folder is None else SpillFile(backend, folder)
        self.upcoming: Callable[[], Iterable[int]] = tuple
        """Gives the buffers of the ops to come, in order."""
        self.timer: Callable[[str, int], AbstractContextManager[None]] = _untimed
        """Surrounds each move, with its direction and its bytes."""
        self._backend = backend
        self._blocks = blocks
        self._users = users
        self._uses: Counter[int] = Counter()
        self._horizon = -1
        """While it fetches ahead: what is needed up to this position stays."""
        backend.make_room = self._make_room

    @property
    def is_enabled(self) -> bool:
        return self.host is not None or self.file is not None

    def bring(self, buffer: int, *, writes: bool) -> Block:
        """The block of a buffer that has a copy, ready for the op that is about to run."""
        block = self.clean.get(buffer) or self._restore(buffer)
        self.copies[buffer].settle()
        self._uses[buffer] += 1
        if writes or self._uses[buffer] >= SETTLED_USES:
            self._drop_copy(buffer)
        return block

    def forget(self, buffer: int) -> None:
        self.copies.pop(buffer).release()
        self._uses.pop(buffer, None)
        if (block := self.clean.pop(buffer, None)) is not None:
            self._backend.free(block)

    def fetch_ahead(self) -> None:
        """Starts the next moves, so that they run beside the kernel that is about to be launched."""
        distances = self._distances()
        wanted = next((each for each in distances if each in self.copies and each not in self.clean), None)
        if wanted is None:
            return
        copy = self.copies[wanted]
        if not copy.is_asynchronous:
            copy.expect()
            return
        self._horizon = distances[wanted]
        try:
            # If it does not fit yet, its own op tries again.
            with suppress(OutOfMemoryError):
                self._restore(wanted)
            # The bus carries both directions at once, so the next to leave sets out now.
            victims = self._victims(copy.nbytes, distances)
            if victims and victims[0] in self._blocks and self._backend.available(copy.nbytes) < copy.nbytes:
                self._save_to_host(victims[0])
        finally:
            self._horizon = -1

    def _make_room(self, lacking: int, complaint: str) -> None:
        # A recording holds its tensors' addresses, and memory of its own.
        if self.is_enabled and self._users.unrecord_idle():
            return
        victims = self._victims(lacking, self._distances())
        if (short := lacking - sum(self._block(each).nbytes for each in victims)) > 0:
            if not self.is_enabled:
                raise OutOfMemoryError(complaint)
            if (pinned := self._users.pinned_by_others()) >= short:
                raise CrowdedError(
                    f"{complaint}. Collectives that are under way keep {pinned:,} on the device"
                )
            raise OutOfMemoryError(
                f"{complaint}. Spilling cannot make room, as an op's own tensors must fit together"
            )
        refusal, freed = "", 0
        for buffer in victims:
            # Once a write has been refused, only those that need none are worth trying.
            if buffer not in self.clean and (refusal or (refusal := self._save(buffer))):
                continue
            freed += self._evict(buffer)
            if freed >= lacking:
                break
        if not freed:
            raise OutOfMemoryError(complaint + refusal)

    def _distances(self) -> dict[int, int]:
        """The position of each buffer's next use, nearest first."""
        distances: dict[int, int] = {}
        for position, buffer in enumerate(islice(self.upcoming(), HORIZON)):
            distances.setdefault(buffer, position)
        return distances

    def _victims(self, lacking: int, distances: Mapping[int, int]) -> Sequence[int]:
        """The buffers that may leave, best first. Of equals, that is the one that has been here longest."""
        pinned, is_lent = self._users.pinned(), self._users.is_lent
        ranked = {
            buffer: (block.nbytes * _TINY < lacking, -distance, buffer not in self.clean)
            for buffer, block in (self._blocks | self.clean).items()
            # A negative id is a rank's scratch memory.
            if buffer >= 0 and block.nbytes and buffer not in pinned and not is_lent(buffer, block)
            if (distance := distances.get(buffer, math.inf)) > self._horizon
        }
        return sorted(ranked, key=ranked.__getitem__)

    def _block(self, buffer: int) -> Block:
        return self._blocks.get(buffer) or self.clean[buffer]

    def _save(self, buffer: int) -> str:
        """Gives the buffer a copy, or else says why not."""
        if self._save_to_host(buffer):
            return ""
        if self.file is None:
            full = "Host memory has taken its share. " * (self.host is not None)
            return f". {full}With Executor(spill_dir=...), other tensors would move to disk to make room"
        block = self._blocks[buffer]
        try:
            with self.timer("spill", block.nbytes):
                self._keep(buffer, self.file.save(block))
        except OSError as error:
            return f". Writing to spill_dir {self.file.folder!r} failed: {error.strerror}"
        return ""

    def _save_to_host(self, buffer: int) -> bool:
        if self.host is None:
            return False
        block = self._blocks[buffer]
        # The copies of buffers that are on the device only save a write, so they make way.
        spare = [each for each in self.clean if self.copies[each].is_asynchronous]
        with self.timer("spill", block.nbytes):
            while (copy := self.host.save(block, _host_share)) is None:
                if not spare:
                    return False
                self._drop_copy(spare.pop())
        self._keep(buffer, copy)
        return True

    def _keep(self, buffer: int, copy: Copy) -> None:
        self.copies[buffer], self.clean[buffer] = copy, self._blocks[buffer]
        del self._blocks[buffer]

    def _drop_copy(self, buffer: int) -> None:
        self._blocks[buffer] = self.clean[buffer]
        del self.clean[buffer]
        self.copies.pop(buffer).release()
        self._uses.pop(buffer, None)

    def _evict(self, buffer: int) -> int:
        self.copies[buffer].settle()
        block = self.clean.pop(buffer)
        self._backend.free(block)
        self._uses.clear()
        self.spilled_bytes += block.nbytes
        return block.nbytes

    def _restore(self, buffer: int) -> Block:
        copy = self.copies[buffer]
        block = self._backend.allocate(copy.nbytes)
        try:
            with self.timer("fetch", copy.nbytes):
                copy.restore(block)
        except BaseException:
            self._backend.free(block)
            raise
        self.clean[buffer] = block
        return block


def _host_share(held: int) -> float:
    return HOST_SHARE * (held + host_memory.available())


def _untimed(direction: str, nbytes: int) -> AbstractContextManager[None]:
    return nullcontext()
