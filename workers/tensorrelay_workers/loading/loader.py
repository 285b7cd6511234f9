"""Finds a worker's kernels: in the process, on the node's disk, in the cluster, and last by compiling.

No thread waits for another worker's compile. A "load" thread reads the disk and loads what arrives, so
cached kernels never queue behind compiles. A "compile" thread asks for a lease only when it is free to use
it, so a cold cluster's compiles spread over its workers.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.cache.key import cache_key
from tensorrelay_workers.cache.tiers import ASK_AGAIN_SECONDS, Lease, Tiers
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.host import Host, Then


@dataclass
class _Search:
    source: KernelSource
    waiters: list[Then] = field(default_factory=list)
    """Empty once it is over."""
    key: str | None = None
    rejected: Entry | None = None
    """What the cache gave that would not load."""
    restarted: bool = False


class _Found(NamedTuple):
    program: Any


class Loader:
    """Lives on its host's loop thread, but for `load_now`."""

    def __init__(self, host: Host, backend: Backend, tiers: Tiers) -> None:
        self._host = host
        self._backend = backend
        self._tiers = tiers
        self._programs: dict[KernelSource, Any] = {}
        self._by_key: dict[str | None, _Found] = {}
        self._searches: dict[KernelSource, _Search] = {}
        self.compiled: Callable[[str, float], None] | None = None
        """Hears of each compile as it ends, on its thread."""
        backend.use_cache(tiers, self.load_now)

    def counters(self) -> dict[str, int]:
        return self._tiers.counters.snapshot()

    def programs(self, sources: Sequence[KernelSource]) -> list[Any] | None:
        """None unless all are loaded."""
        programs = [self._programs.get(source) for source in sources]
        return None if any(program is None for program in programs) else programs

    def load(self, sources: Sequence[KernelSource], then: Then) -> None:
        """Loads the missing ones, of which there is at least one, side by side."""
        programs = {source: self._programs.get(source) for source in sources}
        missing = [source for source, program in programs.items() if program is None]
        errors: list[BaseException | None] = []

        def arrived(source: KernelSource, program: Any, error: BaseException | None) -> None:
            programs[source] = program
            errors.append(error)
            if len(errors) == len(missing):
                error = next((each for each in errors if each is not None), None)
                then([programs[each] for each in sources] if error is None else None, error)

        for source in missing:
            if source not in self._searches:
                self._searches[source] = _Search(source)
                self._step(self._searches[source], "load", self._look)
            self._searches[source].waiters.append(partial(arrived, source))

    def load_now(self, source: KernelSource) -> Any:
        """On the calling thread, for a kernel that an op finds it needs while it runs."""
        search = _Search(source, key=cache_key(source, self._backend.compiler))
        answer = None if search.key is None else self._tiers.fetch(search.key)
        found = self._use(search, answer) if isinstance(answer, Entry) else None
        return (found or self._compile(search, answer if isinstance(answer, Lease) else None)).program

    def _step(self, search: _Search, pool: str, work: Callable[[_Search], object]) -> None:
        self._host.background(pool, partial(work, search), partial(self._stepped, search))

    def _stepped(self, search: _Search, outcome: Any, error: BaseException | None) -> None:
        if not search.waiters:
            return
        if error is not None:
            self._finish(search, None, error)
        elif isinstance(outcome, _Found):
            self._programs[search.source] = outcome.program
            self._finish(search, outcome.program, None)
        elif isinstance(outcome, Future):
            self._await(search, outcome)
        else:
            self._step(search, "compile", self._claim)

    def _finish(self, search: _Search, program: Any, error: BaseException | None) -> None:
        del self._searches[search.source]
        waiters, search.waiters = search.waiters, []
        for then in waiters:
            then(program, error)

    def _await(self, search: _Search, compiled: Future[Entry | None]) -> None:
        waiting = True

        def wake(entry: Entry | None) -> None:
            nonlocal waiting
            if waiting and search.waiters:
                if entry is None:
                    self._step(search, "compile", self._claim)
                else:
                    self._step(search, "load", partial(self._receive, entry=entry))
            waiting = False

        compiled.add_done_callback(lambda _: self._host.post(partial(wake, compiled.result())))
        self._host.later(ASK_AGAIN_SECONDS, partial(wake, None))

    def _restart(self, search: _Search) -> None:
        """Its own compile has stalled, so it joins the others. Whichever attempt ends first counts."""
        if search.waiters and not search.restarted:
            search.restarted = True
            self._step(search, "compile", self._claim)

    # The rest runs on the pools' threads.

    def _look(self, search: _Search) -> _Found | None:
        key = search.key = cache_key(search.source, self._backend.compiler)
        if key is None or key in self._by_key:
            return self._by_key.get(key)
        entry = self._tiers.local(key)
        return None if entry is None else self._use(search, entry)

    def _claim(self, search: _Search) -> _Found | Future[Entry | None]:
        if search.key is None:
            return self._compile(search, None)
        answer = self._tiers.cluster.claim(
            search.key, lambda: self._host.post(partial(self._restart, search))
        )
        if isinstance(answer, Entry):
            return self._receive(search, answer) or self._compile(search, None)
        return self._compile(search, answer) if isinstance(answer, Lease) else answer

    def _receive(self, search: _Search, entry: Entry) -> _Found | None:
        found = self._use(search, entry)
        if found is not None:
            self._tiers.keep(entry)
        return found

    def _use(self, search: _Search, entry: Entry) -> _Found | None:
        if entry == search.rejected:
            return None
        try:
            found = self._by_key[entry.key] = _Found(self._backend.load(search.source, entry.binary))
        except Exception as error:
            search.rejected = entry
            self._tiers.counters.fault(f"the cached {search.source.name} does not load ({error})")
            return None
        self._tiers.counters.add("cache_hits")
        return found

    def _compile(self, search: _Search, lease: Lease | None) -> _Found:
        source, compiler, entry = search.source, self._backend.compiler, None
        try:
            self._tiers.permit(f"the kernel {source.name} for {compiler.target}")
            listener = self.compiled
            began = self._host.now() if listener else 0
            binary = compiler.compile(source)
            if listener is not None:
                listener(source.name, began)
            self._tiers.counters.add("compiles")
            found = _Found(self._backend.load(source, binary))
            # If an included file changed during the compile, the binary may belong to neither key.
            if search.key is not None and search.key == cache_key(source, compiler):
                entry = Entry(search.key, source.name, compiler.target, compiler.version, binary)
                self._by_key[entry.key] = found
                self._tiers.keep(entry)
            return found
        finally:
            if lease is not None:
                lease.end(entry)
            elif entry is not None:
                self._tiers.cluster.offer(entry)
