"""The cache actor, and a worker's channel to it.

A cluster has one, found by name. It belongs to no job, so that it serves the next one too, and it ends
itself once no worker has been heard from for a while. It holds nothing that cannot be made again, so
whoever finds it dead or wedged replaces it.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import ray

from tensorrelay_workers.actors.ray_internals import HEAD_RESOURCE
from tensorrelay_workers.cache.counters import Counters
from tensorrelay_workers.cache.entry import MAX_BYTES, Entry
from tensorrelay_workers.cache.progress import Progress
from tensorrelay_workers.cache.settings import CacheSettings
from tensorrelay_workers.cache.shared import LEASE_SECONDS, SharedCache, holder_name
from tensorrelay_workers.cache.tiers import Lease

NAMESPACE = "tensorrelay"
NAME = "kernel-cache-2"
"""Jobs of different releases may meet here, so the number goes up when a call or `CacheSettings` changes."""

IDLE_SECONDS = 600.0
ANSWER_SECONDS = 10.0
"""Long enough for the actor to start on a busy node."""
REST_SECONDS = 60.0
"""How long a worker does without the actor after a replacement has failed too."""
_BEAT_SECONDS = 0.5
_GATHER_SECONDS = 0.02


class CacheActor(SharedCache):
    def __init__(self, idle: float) -> None:
        context = ray.get_runtime_context()
        super().__init__(context.get_node_id())
        threading.Thread(target=self._expire, args=(context.current_actor, idle), daemon=True).start()

    def _expire(self, actor: Any, idle: float) -> None:
        while (left := self.last_asked + idle - time.monotonic()) > 0:
            time.sleep(left)
        ray.kill(actor)


_RemoteCache: Any = ray.remote(CacheActor)


def on_the_head() -> dict[str, Any]:
    """An actor's options for the node that no autoscaler takes away, outside any placement group."""
    nodes = (node for node in ray.nodes() if node["Alive"])
    head = max(nodes, key=lambda node: HEAD_RESOURCE in node["Resources"])
    # A soft affinity lands elsewhere when the node that places it has yet to hear of the head.
    return {"label_selector": {"ray.io/node-id": head["NodeID"]}, "scheduling_strategy": "DEFAULT"}


def cache_actor() -> Any:
    """Starts it if it is not there."""
    with contextlib.suppress(ValueError):
        return ray.get_actor(NAME, NAMESPACE)
    return _RemoteCache.options(
        name=NAME,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        max_concurrency=100_000,
        enable_task_events=False,
        **on_the_head(),
    ).remote(IDLE_SECONDS)


class _Held(NamedTuple):
    key: str
    progress: Progress
    stalled: Callable[[], None]


class CacheClient:
    """The real `Cluster`. A thread of its own renews leases and sends offers."""

    def __init__(self, settings: CacheSettings, actor: Any, counters: Counters) -> None:
        self._settings = settings
        self._counters = counters
        self._name = holder_name(ray.get_runtime_context().get_node_id(), os.getpid())
        self._actor = actor
        self._failed: Any = None
        """The actor, if a call to it has failed."""
        self._replacing = threading.Lock()
        self._resting_until = 0.0
        self._held: dict[str, _Held] = {}
        self._offers: list[Entry] = []
        self._work = threading.Event()
        self._send("renew", [])
        threading.Thread(target=self._tend, name="tensorrelay-leases", daemon=True).start()

    def claim(self, key: str, stalled: Callable[[], None]) -> Entry | Lease | Future[Entry | None]:
        token = f"{self._name}/{secrets.token_hex(8)}"
        answer = self._ask(key, token)
        if isinstance(answer, Entry):
            return answer
        if answer == "busy":
            compiled: Future[Entry | None] = Future()
            self._send("wait", key).add_done_callback(partial(_decode_into, compiled))
            return compiled
        if answer == "holder died":
            self._counters.fault("a worker died while it compiled a kernel")
        elif answer == "holder silent":
            self._counters.fault(
                f"the worker that was compiling a kernel has not been heard from for {LEASE_SECONDS:g} s, "
                "so this one compiles it too"
            )
        self._held[token] = _Held(key, Progress(), stalled)
        self._work.set()
        return Lease(partial(self._end, key, token))

    def offer(self, entry: Entry) -> None:
        self._offers.append(entry)
        self._work.set()

    def _ask(self, key: str, token: str) -> Entry | str | None:
        for is_last in False, True:
            if time.monotonic() < self._resting_until:
                break
            actor = None
            try:
                actor = self._current()
                answer = ray.get(actor.claim.remote(self._settings, key, token), timeout=ANSWER_SECONDS)
                return Entry.decode(answer) if isinstance(answer, bytes) else str(answer)
            except Exception:
                if actor is self._actor:
                    self._failed = actor
                if is_last:
                    self._resting_until = time.monotonic() + REST_SECONDS
        self._counters.fault("the cluster's cache actor cannot be reached")
        return None

    def _current(self) -> Any:
        with self._replacing:
            if self._failed is self._actor:
                self._counters.fault("the cluster's cache actor died or stopped answering")
                ray.kill(self._actor)  # A wedged one would keep the name.
                self._actor = cache_actor()
            return self._actor

    def _send(self, method: str, *args: Any) -> Future[Any]:
        """Gives None if the call fails, and leaves the actor to be replaced before the next."""
        outcome: Future[Any] = Future()

        def answered(call: Future[Any]) -> None:
            if (failed := call.exception() is not None) and actor is self._actor:
                self._failed = actor
            outcome.set_result(None if failed else call.result())

        try:
            actor = self._actor if time.monotonic() < self._resting_until else self._current()
            getattr(actor, method).remote(self._settings, *args).future().add_done_callback(answered)
        except Exception:
            outcome.set_result(None)
        return outcome

    def _end(self, key: str, token: str, entry: Entry | None) -> None:
        self._held.pop(token, None)
        if entry is None or not self._send_entries([entry]):
            self._send("give_up", key, token)

    def _send_entries(self, entries: list[Entry]) -> bool:
        fitting = [(entry.key, data) for entry in entries if len(data := entry.encode()) <= MAX_BYTES]
        if fitting:
            self._send("offer", fitting)
        return bool(fitting)

    def _tend(self) -> None:
        renewed = time.monotonic()
        while True:
            woken = self._work.wait(_BEAT_SECONDS if self._held else IDLE_SECONDS / 10)
            # A warm worker finds its kernels in a burst, and one call can carry them all.
            time.sleep(_GATHER_SECONDS)
            self._work.clear()
            self._send_entries([self._offers.pop() for _ in range(len(self._offers))])
            if not woken or (self._held and time.monotonic() - renewed > _BEAT_SECONDS):
                renewed = time.monotonic()
                self._renew()

    def _renew(self) -> None:
        for token, held in self._held.copy().items():
            if held.progress.has_stalled():
                self._counters.fault("a compile stalled, so it is tried again")
                self._end(held.key, token, None)
                held.stalled()
        self._send("renew", [(held.key, token) for token, held in self._held.copy().items()])


def _decode_into(compiled: Future[Entry | None], call: Future[bytes | None]) -> None:
    entry = None
    try:
        entry = None if (data := call.result()) is None else Entry.decode(data)
    finally:
        compiled.set_result(entry)
