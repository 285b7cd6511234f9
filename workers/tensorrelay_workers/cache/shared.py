"""The cluster's tier: binaries in memory, and leases so that only one worker compiles each."""

import asyncio
import contextlib
from collections import OrderedDict

LEASE = 10.0
"""Seconds after which a compile is taken to have died, and the next worker tries."""
MAX_BYTES = 256 << 20


class SharedCache:
    def __init__(self, lease: float = LEASE) -> None:
        self._lease = lease
        self._binaries: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._leases: dict[str, tuple[asyncio.Event, float]] = {}

    async def claim(self, key: str) -> bytes | None:
        """The binary, after waiting for whoever compiles it; or None, and the caller holds the lease."""
        clock = asyncio.get_running_loop().time
        while key not in self._binaries:
            ended, deadline = self._leases.get(key, (asyncio.Event(), 0.0))
            if deadline <= clock():
                self._leases[key] = ended, clock() + self._lease
                return None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), deadline - clock())
        self._binaries.move_to_end(key)
        return self._binaries[key]

    async def release(self, key: str, binary: bytes | None) -> None:
        """Ends the lease, with the binary or, after a failed compile, without."""
        if binary is not None and key not in self._binaries:
            self._binaries[key] = binary
            self._bytes += len(binary)
            while self._bytes > MAX_BYTES:
                self._bytes -= len(self._binaries.popitem(last=False)[1])
        if key in self._leases:
            self._leases.pop(key)[0].set()
