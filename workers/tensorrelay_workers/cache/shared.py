"""The cluster's tier: entries in memory and on one disk, and leases so that one worker compiles each."""

import asyncio
import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

from tensorrelay_workers.cache.disk import DiskError
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.cache.settings import CacheSettings
from tensorrelay_workers.cache.tiers import ASK_AGAIN_SECONDS
from tensorrelay_workers.protocol.errors import UsageError

LEASE_SECONDS = 10.0
"""How long a lease lasts without being renewed. On a busy node a living worker may be silent for seconds."""
DISK_SECONDS = 3.0
MAX_BYTES = 256 << 20

Answer = bytes | Literal["granted", "holder died", "holder silent", "busy"]
_Slot = tuple[str | None, str]


def holder_name(node: str, pid: int) -> str:
    return f"{node}:{pid}"


@dataclass
class _Lease:
    token: str
    deadline: float
    died: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class SharedCache:
    """Entries come and go encoded. A `token` names one claim, so a holder that wakes late ends no other.

    A token is its worker's `holder_name`, a slash, and anything.
    """

    def __init__(self, node: str | None = None, lease: float = LEASE_SECONDS) -> None:
        self.last_asked = time.monotonic()
        self._lease = lease
        self._disk = functools.lru_cache(16)(lambda settings: settings.disk(node))
        self._entries: OrderedDict[_Slot, bytes] = OrderedDict()
        self._bytes = 0
        self._leases: dict[_Slot, _Lease] = {}
        self._writer = ThreadPoolExecutor(1)
        self._written: set[object] = set()
        self._forget_at = 0.0

    async def claim(self, settings: CacheSettings, key: str, token: str) -> Answer:
        """Never waits for a compile. Unless it gives the entry or "busy", the caller holds the lease."""
        slot, self.last_asked = (settings.cache_dir, key), time.monotonic()
        if slot not in self._entries and not self._is_held(slot):
            with contextlib.suppress(DiskError, UsageError, TimeoutError):
                entry = await asyncio.wait_for(asyncio.to_thread(self._disk(settings).get, key), DISK_SECONDS)
                if entry is not None and slot not in self._entries:
                    self._store(slot, entry.encode())
        if slot in self._entries:
            self._entries.move_to_end(slot)
            self._write_behind(settings, key, self._entries[slot])
            return self._entries[slot]
        if self._is_held(slot):
            return "busy"
        lapsed = self._leases.get(slot)
        self._end(slot)
        self._leases[slot] = _Lease(token, time.monotonic() + self._lease)
        return "granted" if lapsed is None else "holder died" if lapsed.died else "holder silent"

    async def wait(self, settings: CacheSettings, key: str) -> bytes | None:
        """The entry once its holder gives it, or None when it is time to claim again."""
        slot, limit = (settings.cache_dir, key), time.monotonic() + ASK_AGAIN_SECONDS
        while (lease := self._leases.get(slot)) and (
            left := min(lease.deadline, limit) - time.monotonic()
        ) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(lease.ended.wait(), left)
        return self._entries.get(slot)

    async def renew(self, settings: CacheSettings, held: Sequence[tuple[str, str]]) -> None:
        """`held` pairs keys with tokens. It may be empty: every live worker calls now and then."""
        now = self.last_asked = time.monotonic()
        for key, token in held:
            if (lease := self._leases.get((settings.cache_dir, key))) and lease.token == token:
                lease.deadline = now + self._lease
        for slot in [
            slot for slot, lease in self._leases.items() if lease.deadline < now - 100 * self._lease
        ]:
            self._end(slot)

    async def give_up(self, settings: CacheSettings, key: str, token: str) -> None:
        slot = settings.cache_dir, key
        if slot in self._leases and self._leases[slot].token == token:
            self._end(slot)

    async def release(self, holders: Collection[str], died: bool) -> None:
        """From a driver: these workers have died, or else it has ended them, so nobody need wait for them."""
        for slot, lease in list(self._leases.items()):
            if lease.token.rpartition("/")[0] not in holders:
                continue
            if died:
                lease.died, lease.deadline = True, time.monotonic()
                lease.ended.set()
            else:
                self._end(slot)

    async def offer(self, settings: CacheSettings, entries: Sequence[tuple[str, bytes]]) -> None:
        """Takes entries under their keys, from whoever has them, and ends their leases."""
        self.last_asked = time.monotonic()
        for key, data in entries:
            self._store((settings.cache_dir, key), data)
            self._write_behind(settings, key, data)

    def _write_behind(self, settings: CacheSettings, key: str, data: bytes) -> None:
        """Keeps every kernel in use on this disk, even after a `clear`, so that an export here is whole."""

        def write() -> None:
            with contextlib.suppress(DiskError, UsageError):
                self._disk(settings).put(Entry.decode(data))

        # A large cluster asks for the same entry many times in a moment.
        if time.monotonic() > self._forget_at:
            self._written, self._forget_at = set(), time.monotonic() + DISK_SECONDS
        if (mark := (settings, key, hash(data))) not in self._written:
            self._written.add(mark)
            self._writer.submit(write)

    def _is_held(self, slot: _Slot) -> bool:
        return slot in self._leases and self._leases[slot].deadline > time.monotonic()

    def _end(self, slot: _Slot) -> None:
        if (lease := self._leases.pop(slot, None)) is not None:
            lease.ended.set()

    def _store(self, slot: _Slot, data: bytes) -> None:
        self._bytes += len(data) - len(self._entries.pop(slot, b""))
        self._entries[slot] = data
        while self._bytes > MAX_BYTES:
            self._bytes -= len(self._entries.popitem(last=False)[1])
        self._end(slot)
