"""Reads what a cluster's executors have posted. It talks to the head alone, and is no job of the cluster."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import TypeVar

import ray.exceptions

from tensorrelay._cluster import connection
from tensorrelay_workers.actors.ray_internals import Store, Tables, connect_to_head
from tensorrelay_workers.actors.status_store import (
    COUNTERS,
    GAUGES,
    NAMESPACE,
    REPEAT_SECONDS,
    Record,
    parse_key,
)
from tensorrelay_workers.protocol.errors import UsageError

_Result = TypeVar("_Result")

ANSWER_SECONDS = 10
SILENT_SECONDS = 3 * REPEAT_SECONDS
_WORKER_FIELDS = (
    *("index", "device", "node", "pid", "has_work", "running", "channel", "channel_refusal", "peers_by_ray"),
    "gpu_paths",
    *(name for name in GAUGES | COUNTERS if name not in ("unfinished_tokens", "worker_up")),
)


class StatusStore:
    """The records of a cluster. Whether their processes live is Ray's to say, since the killed cannot."""

    def __init__(self, store: Store, tables: Tables) -> None:
        self._store = store
        self._tables = tables

    def executors(self) -> list[Record]:
        """Oldest first."""
        hosts = self.hosts()
        keys = [key for key in self._store.all_keys() if self._lives(key, hosts)]
        drivers: dict[str, Record] = {}
        workers: defaultdict[str, dict[int, Record]] = defaultdict(dict)
        records = [(parse_key(key)[0], json.loads(value)) for key, value in self._store.get(keys).items()]
        # A worker that was given up for lost may outlast the start of its replacement.
        for name, record in sorted(records, key=lambda pair: pair[1]["started"]):
            if "workers" in record:
                drivers[name] = record
            else:
                workers[name][record["index"]] = record
        return [_executor(name, driver, workers[name], hosts) for name, driver in drivers.items()]

    def hosts(self) -> dict[str, str]:
        """The address of each living node, by its id."""
        nodes = self._tables.nodes()
        return {node["NodeID"]: node["NodeManagerAddress"] for node in nodes if node["Alive"]}

    def sweep(self) -> None:
        # The keys first, so that none is of a node that joined after the other look.
        keys = self._store.all_keys()
        hosts = self.hosts()
        for key in keys:
            if not self._lives(key, hosts):
                self._store.delete(key)

    def _lives(self, key: bytes, hosts: dict[str, str]) -> bool:
        # Nobody is left to report the processes of a node that died.
        return self._tables.node_of(parse_key(key)[1]) in hosts


def _executor(name: str, driver: Record, posted: dict[int, Record], hosts: dict[str, str]) -> Record:
    def worker(known: Record) -> Record:
        own = posted.get(known["index"])
        row = known | (own or {})
        return {field: row.get(field) for field in _WORKER_FIELDS} | _presence(row["node"], own, hosts)

    return {
        "id": name,
        **{field: driver[field] for field in ("job", "program", "node", "pid", "unfinished_tokens")},
        "started": datetime.fromtimestamp(driver["started"], UTC).isoformat(timespec="seconds"),
        **_presence(driver["node"], driver, hosts),
        "workers": [worker(known) for known in driver["workers"]],
    }


def _presence(node: str, record: Record | None, hosts: dict[str, str]) -> Record:
    age = None if record is None else round(max(time.time() - record["posted"], 0), 1)
    state = "lost" if age is None else "silent" if age > SILENT_SECONDS else "up"
    return {"host": hosts.get(node), "state": state, "age_seconds": age}


class Survey:
    """A connection to one head. Each method answers or raises UsageError within a bounded time."""

    def __init__(self, address: str) -> None:
        self.address = address
        if "://" in address:
            raise UsageError(
                f"{address} is not a cluster's host:port. Give the host:port that `ray start` printed, "
                "or run this on the cluster with `ray job submit`"
            )
        self._board = self._ask(lambda: StatusStore(*connect_to_head(address, NAMESPACE, ANSWER_SECONDS)))

    def executors(self) -> list[Record]:
        return [{"cluster": self.address} | each for each in self._ask(self._board.executors)]

    def nodes(self) -> int:
        return len(self._ask(self._board.hosts))

    def _ask(self, calls: Callable[[], _Result]) -> _Result:
        """On a thread that can be abandoned, as some of Ray's calls take no timeout."""
        answer: Future[_Result] = Future()

        def run() -> None:
            try:
                connection.knock(self.address)  # Ray's own calls wait for a head that is gone to return.
                answer.set_result(calls())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=run, name="tensorrelay-survey", daemon=True).start()
        try:
            return answer.result(ANSWER_SECONDS)
        except ray.exceptions.AuthenticationError as error:
            raise UsageError(
                f"the Ray at {self.address} needs its authentication token, which is missing or wrong here. "
                "Put it in RAY_AUTH_TOKEN; `ray get-auth-token` prints it on the head"
            ) from error
        except UsageError:
            raise
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            cause = str(error) or f"no answer in {ANSWER_SECONDS} s"
            raise UsageError(
                f"cannot reach the Ray at {self.address}: {cause}. Check that it is running, and that this "
                "is the host:port that `ray start` printed"
            ) from error
