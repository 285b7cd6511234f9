"""Where drivers and workers post their figures: Ray's key-value store, and Ray's metrics.

They post rather than answer, so a reader waits for no process that is busy, blocked or dead.
"""

import contextlib
import functools
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import psutil
import ray
from ray.util.metrics import Counter, Gauge

from tensorrelay_workers.actors.ray_internals import Store, add_to_counter
from tensorrelay_workers.protocol.errors import UsageError

logger = logging.getLogger("tensorrelay")

NAMESPACE = b"tensorrelay-status-1"
"""Jobs of different releases may meet here, so the number goes up when a record loses or changes a field."""
SAMPLE_SECONDS = 1.0
REPEAT_SECONDS = 5.0
"""How often a record that has not changed is posted again, to show that its process responds."""
CALL_SECONDS = 2.0

GAUGES = {
    "unfinished_tokens": "Tokens of an executor that have not settled.",
    "worker_up": "1 while a worker is up, and 0 while it awaits its replacement.",
    "driver_queued_ops": "Ops that the driver has yet to send to a worker.",
    "worker_queued_ops": "Ops that a worker has received and not yet looked at.",
    "held_ops": "Ops that wait on a worker for another op, a peer, an ObjectRef, a kernel or memory.",
    "live_tensors": "A worker's buffers.",
    "live_bytes": "Device memory in a worker's buffers.",
    "memory_limit_bytes": "A worker's memory_limit, if it has one.",
    "process_bytes": "Resident host memory of a worker's process.",
}
COUNTERS = {
    "launches": "Compute ops run.",
    "compiles": "Kernels compiled.",
    "cache_hits": "Kernels loaded from the disk or from another worker instead of compiled.",
    "cache_faults": "Times that the kernel cache failed.",
    "sent_bytes": "Tensor data sent to other workers.",
    "spilled_bytes": "Tensor data moved off the device to make room.",
}

Record = dict[str, Any]
"""A worker's has its `index`. A driver's has `workers`, a list of what it knows of each, with its `index`."""


def parse_key(key: bytes) -> tuple[str, str]:
    """The executor, and Ray's id for the process that posted."""
    executor, _, process = key.decode().partition("/")
    return executor, process


class Poster:
    """Posts a record now, and from then on from a thread of its own. A failure to post fails nothing."""

    def __init__(
        self,
        executor: str,
        sample: Callable[[], Record],
        guard: AbstractContextManager[None] | None = None,
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        """`sample` takes no lock. `guard` surrounds Ray calls. The thread calls `prepare` first."""
        self._executor = executor
        self._sample = sample
        self._guard = guard or contextlib.nullcontext()
        self._posted: Record = {}
        self._due = 0.0
        self._counted: dict[str, int] = {}
        self._stopped = threading.Event()
        with self._guard:
            self._store = Store.own(NAMESPACE, CALL_SECONDS)
            self._key = f"{executor}/{ray.get_runtime_context().get_worker_id()}".encode()
        self._attempt(self._post)
        self._thread = threading.Thread(
            target=self._run, args=(prepare,), name="tensorrelay-status", daemon=True
        )
        self._thread.start()

    def withdraw(self) -> None:
        """Stops, and removes all of the executor's records."""
        self._stopped.set()
        self._thread.join(CALL_SECONDS)
        prefix = f"{self._executor}/".encode()
        self._attempt(lambda: self._store.delete(prefix, prefix=True))

    def _run(self, prepare: Callable[[], None]) -> None:
        self._attempt(prepare)
        while not self._stopped.wait(SAMPLE_SECONDS):
            self._attempt(self._post)

    def _attempt(self, calls: Callable[[], object]) -> None:
        try:
            with self._guard:
                calls()
        except UsageError:  # Ray has shut down.
            self._stopped.set()
        except Exception:
            logger.debug("the status could not be posted", exc_info=True)

    def _post(self) -> None:
        record = self._sample()
        if record != self._posted or time.monotonic() >= self._due:
            value = json.dumps(record | {"posted": time.time()}).encode()
            self._store.put(self._key, value)
            self._posted, self._due = record, time.monotonic() + REPEAT_SECONDS
        # Ray drops a gauge that was not set since its last export, so each is set even if it is unchanged.
        for name, value, labels in self._figures(record):
            if name in GAUGES:
                _metric(name, tuple(labels)).set(value, labels)
            elif value != self._counted.get(name):
                # A series starts at 0, or Prometheus would miss its first event.
                add_to_counter(_metric(name, tuple(labels)), value - self._counted.get(name, 0), labels)
                self._counted[name] = value

    def _figures(self, record: Record) -> Iterator[tuple[str, Any, dict[str, str]]]:
        for row in record, *record.get("workers", ()):
            labels = {"executor": self._executor} | ({"worker": str(row["index"])} if "index" in row else {})
            yield from ((name, row[name], labels) for name in row if name in GAUGES or name in COUNTERS)


def post_worker(
    executor: str, index: int, device: str, memory_limit: int | None, figures: Callable[[], Record]
) -> None:
    """For the rest of this process's life."""
    process, node = psutil.Process(), ray.get_runtime_context().get_node_id()
    identity = {"index": index, "device": device, "node": node, "pid": process.pid, "started": time.time()}
    identity["memory_limit_bytes"] = memory_limit
    Poster(executor, lambda: identity | figures() | {"process_bytes": process.memory_info().rss})


@functools.cache
def _metric(name: str, labels: tuple[str, ...]) -> Any:
    """One for all the executors of a process."""
    kind = Gauge if name in GAUGES else Counter
    return kind(f"tensorrelay_{name}", (GAUGES | COUNTERS)[name], labels)
