"""The worker actor."""

import gc
import os
import threading
import traceback
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import ray

from tensorrelay_workers.actors.cache import CacheClient
from tensorrelay_workers.actors.channels import ChannelSettings, WorkerChannels
from tensorrelay_workers.actors.host import RayHost
from tensorrelay_workers.actors.status_store import post_worker
from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.cache.counters import Counters
from tensorrelay_workers.cache.settings import CacheSettings
from tensorrelay_workers.cache.tiers import Tiers
from tensorrelay_workers.comm.ring import Door
from tensorrelay_workers.comm.sockets import Endpoint
from tensorrelay_workers.comm.uplink import Uplink
from tensorrelay_workers.engine.session import Envelope
from tensorrelay_workers.loading.loader import Loader
from tensorrelay_workers.memory.store import Store
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Encoded
from tensorrelay_workers.runtime.paths import Seat
from tensorrelay_workers.runtime.worker import Worker

COMPILE_THREADS = 4


class Settings(NamedTuple):
    device: str
    threads: int
    memory_limit: int | None
    spill_dir: str | None
    cache: CacheSettings
    channels: ChannelSettings


class WorkerActor:
    """A threaded actor whose calls hand their messages to the host's loop and wait for the answer."""

    def __init__(self, settings: Settings, cache: Any) -> None:
        self._settings = settings
        self._cache = cache
        self._options = {"card": str(ray.get_gpu_ids()[0])} if settings.device == "cuda" else {}
        self._last_words: SimpleQueue[str] = SimpleQueue()
        pools = {"op": 1, "sockets": 1, "fence": 1, "transfers": 1, "load": 2, "compile": COMPILE_THREADS}
        self._host = RayHost(pools, self._crashed)

    def open(
        self, index: int, lost: Failure, executor: str, secret: bytes
    ) -> tuple[Door | None, str, int | None] | str:
        """Gives any door, its back end's numerics and its capacity; or why it cannot start."""
        device, threads, memory_limit, spill_dir, cache, channels = self._settings
        node, counters = ray.get_runtime_context().get_node_id(), Counters()
        if channels.is_embedded:  # NCCL would otherwise listen on the machine's outward interface.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        try:
            disk, may_compile = cache.disk(node), cache.may_compile(node)
            backend = open_backend(device, threads=threads, memory_limit=memory_limit, **self._options)
            store = Store(backend, spill_dir)
        except UsageError as error:
            return str(error)
        tiers = Tiers(disk, CacheClient(cache, self._cache, counters), counters, may_compile=may_compile)
        loader = Loader(self._host, backend, tiers)
        self._uplink = Uplink(lambda batch, reply: self._worker.exchange(batch, reply))
        self._channels = WorkerChannels(self._host, self._uplink, channels, secret, lost)
        seat = Seat(node, channels.refusal_of_nccl())
        self._worker: Worker = Worker(self._host, self._channels.to_peers, store, loader, index, lost, seat)
        post_worker(executor, index, device, memory_limit, self._figures)
        # Ray's and NumPy's modules are most of the heap, and every full collection would walk them.
        gc.freeze()
        return self._channels.door, backend.numerics, self._worker.capacity()

    def exchange(self, envelopes: list[Envelope]) -> None:
        """Takes batches that the driver's connection cannot carry."""
        self._host.run_soon(partial(self._uplink.receive, envelopes))

    def collect(self, collected: int) -> list[Envelope]:
        """Stays open until there are reports that the driver's connection cannot carry."""
        answer: SimpleQueue[list[Envelope]] = SimpleQueue()
        self._host.run_soon(partial(self._uplink.collect, collected, answer.put))
        return answer.get()

    def listen(self, is_local: bool) -> Endpoint | str:
        answer: SimpleQueue[Endpoint | str] = SimpleQueue()
        self._host.run_soon(lambda: answer.put(self._channels.listen(is_local)))
        return answer.get()

    def deliver(self, batch: list[Encoded]) -> None:
        """Takes messages from a peer."""
        self._host.run_soon(partial(self._channels.calls.receive, batch))

    def watch(self) -> str:
        """Stays open for the worker's life, so that the driver hears of its death even while idle."""
        return self._last_words.get()

    def _figures(self) -> dict[str, Any]:
        refusals = sorted(self._channels.refusals().items())
        return self._worker.figures() | {"peers_by_ray": [{"index": at, "why": why} for at, why in refusals]}

    def _crashed(self, error: BaseException) -> None:
        # Its state can no longer be trusted, so it must not answer again. The driver kills and replaces it.
        self._last_words.put("".join(traceback.format_exception_only(error)).strip())
        traceback.print_exception(error)
        threading.Event().wait()


RemoteWorker: Any = ray.remote(WorkerActor)
