"""A worker's way to binaries: its node's disk, then the cluster. A fault of either is counted, not raised."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from tensorrelay_workers.cache.counters import Counters
from tensorrelay_workers.cache.disk import Disk, DiskError
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.protocol.errors import CompileError

ASK_AGAIN_SECONDS = 5.0
"""How long a waiter trusts the cluster to wake it."""


class Lease(NamedTuple):
    """The turn to compile a kernel."""

    end: Callable[[Entry | None], None]
    """Takes the outcome, once."""


class Cluster(Protocol):
    """A `SharedCache` from afar. Neither call raises: one that is away grants every lease."""

    def claim(self, key: str, stalled: Callable[[], None]) -> Entry | Lease | Future[Entry | None]:
        """A future stands for another worker's compile. If it gives None or is late, claim again.

        `stalled` hears that the lease was given up because the calling thread made no progress.
        """

    def offer(self, entry: Entry) -> None: ...


class Tiers:
    def __init__(self, disk: Disk, cluster: Cluster, counters: Counters, *, may_compile: bool = True) -> None:
        self.cluster = cluster
        self.counters = counters
        self._disk = disk
        self._may_compile = may_compile

    def local(self, key: str) -> Entry | None:
        try:
            entry = self._disk.get(key)
        except DiskError as error:
            self.counters.fault(str(error))
            return None
        if entry is not None:
            self.cluster.offer(entry)  # Another node may lack it.
        return entry

    def keep(self, entry: Entry) -> None:
        try:
            self._disk.put(entry)
        except DiskError as error:
            self.counters.fault(str(error))

    def fetch(self, key: str) -> Entry | Lease:
        """The whole look-up on the calling thread, for one that cannot go on without the kernel."""
        if (entry := self.local(key)) is not None:
            return entry
        while isinstance(answer := self.cluster.claim(key, lambda: None), Future):
            with contextlib.suppress(TimeoutError):
                answer.result(ASK_AGAIN_SECONDS)
        if isinstance(answer, Entry):
            self.keep(answer)
        return answer

    def permit(self, what: str) -> None:
        """Comes before every compile."""
        if not self._may_compile:
            raise CompileError(
                f"{what} is not in the cache at {self._disk.folder.parent}, and allow_compile=False or "
                "TENSORRELAY_ALLOW_COMPILE=0 forbids compiling it. Run `tensorrelay cache warm`, or import "
                "a bundle exported after a run of this job"
            )
