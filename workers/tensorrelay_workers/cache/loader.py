"""Finds a worker's kernels: in the process, on the node's disk, in the cluster, and last by compiling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.cache.disk import Disk
from tensorrelay_workers.cache.key import cache_key
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.host import Host, Then


class Cluster(Protocol):
    """A `SharedCache` from afar. Neither call raises: a cache that is away has nothing."""

    def claim(self, key: str) -> bytes | None: ...

    def release(self, key: str, binary: bytes | None) -> None: ...


class Loader:
    def __init__(self, host: Host, backend: Backend, disk: Disk, cluster: Cluster) -> None:
        self._host = host
        self._backend = backend
        self._disk = disk
        self._cluster = cluster
        self._programs: dict[KernelSource, Any] = {}
        self._waiting: dict[KernelSource, list[Callable[[BaseException | None], None]]] = {}
        self._counters = {"compiles": 0, "cache_hits": 0}

    def counters(self) -> dict[str, int]:
        return self._counters

    def programs(self, sources: Sequence[KernelSource]) -> list[Any] | None:
        """None unless all are loaded."""
        programs = [self._programs.get(source) for source in sources]
        return None if any(program is None for program in programs) else programs

    def load(self, sources: Sequence[KernelSource], then: Then) -> None:
        """Loads the missing ones, of which there is at least one, side by side."""
        missing = [source for source in dict.fromkeys(sources) if source not in self._programs]
        errors: list[BaseException | None] = []

        def arrived(error: BaseException | None) -> None:
            errors.append(error)
            if len(errors) == len(missing):
                then(self.programs(sources), next(filter(None, errors), None))

        for source in missing:
            if source not in self._waiting:
                self._host.background("compile", partial(self._find, source), partial(self._found, source))
            self._waiting.setdefault(source, []).append(arrived)

    def _found(self, source: KernelSource, found: Any, error: BaseException | None) -> None:
        if error is None:
            self._programs[source], counter = found
            self._counters[counter] += 1
        for arrived in self._waiting.pop(source):
            arrived(error)

    def _find(self, source: KernelSource) -> tuple[Any, str]:
        compiler = self._backend.compiler
        key, counter = cache_key(source, compiler), "cache_hits"
        binary = kept = self._disk.get(key)
        try:
            binary = binary or self._cluster.claim(key)
            if binary is None:
                binary, counter = compiler.compile(source), "compiles"
        finally:
            self._cluster.release(key, binary)
        if kept is None:
            self._disk.put(key, binary)
        return self._backend.load(source, binary), counter
