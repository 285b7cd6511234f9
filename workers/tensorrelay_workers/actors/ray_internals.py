"""Every name of Ray's that is not public. No other module uses one.

Importing this module checks Ray's version and finds the names, so a Ray that lacks one is refused before
anything starts. The names that only one command needs are found when that command begins.
"""

import contextlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import ray

from tensorrelay_workers.protocol.errors import UsageError

OLDEST = (2, 54)
"""`make package` runs on it. On older Rays, a group tied to a dead node blocks every other group."""
NEWEST_TESTED = (2, 61)


def _unsupported(problem: str) -> UsageError:
    oldest, (major, minor) = "{}.{}".format(*OLDEST), NEWEST_TESTED
    return UsageError(
        f"Ray {ray.__version__} {problem}. Tensorrelay is tested on Ray {oldest} to {major}.{minor}: run "
        f'`pip install "ray>={oldest},<{major}.{minor + 1}"` here and on every node of the cluster'
    )


def _find(path: str, *, using: str | None = None) -> Any:
    """`using` is an attribute that the function at `path` sets, and that so exists only once Ray runs."""
    try:
        found = pkgutil.resolve_name(path)
        if using is None or using in inspect.unwrap(found).__code__.co_names:
            return found
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"lacks {path}, which Tensorrelay needs") from error
    raise _unsupported(f"lacks {using} in {path}, which Tensorrelay needs")


def _require(owner: str, *names: str) -> None:
    """For the attributes that this module uses on Ray's objects."""
    for name in names:
        _find(f"{owner}.{name}")


class _Variable:
    """An attribute that Ray or this module assigns, and so is looked up at each use."""

    def __init__(self, owner: str, name: str) -> None:
        _find(f"{owner}{'.' if ':' in owner else ':'}{name}")
        self._owner, self._name = _find(owner), name

    def get(self) -> Any:
        return getattr(self._owner, self._name)

    def set(self, value: Any) -> None:
        setattr(self._owner, self._name, value)

    def patched(self, value: Any) -> AbstractContextManager[Any]:
        return mock.patch.object(self._owner, self._name, value)


if tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < OLDEST:
    raise _unsupported("is too old")


# Starting and stopping.

_cluster_mode = _Variable("ray._private.ray_constants", "ENABLE_RAY_CLUSTER")
_uv_hook = _Variable("ray._private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
_join_attempts = _Variable("ray._private.ray_constants", "NUM_REDIS_GET_RETRIES")
_start_api_server = _Variable("ray._private.node:Node", "start_api_server")
_start_monitor = _Variable("ray._private.node:Node", "start_monitor")
_node = _Variable("ray._private.worker", "_global_node")
_find("ray._private.node:Node.__init__", using="all_processes")

disconnect = _Variable("ray._private.worker", "disconnect")
"""The first step of a shutdown that a caller can notice. Ray has no hook for a shutdown."""
shutdown_lock: AbstractContextManager[Any] = _find("ray._private.worker:_connect_or_shutdown_lock")
"""Ray holds it for the whole of a shutdown."""


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """The part of a quiet start that no environment variable reaches once Ray is imported."""
    with (
        # Binds to loopback and skips the look-up of an outward address.
        _cluster_mode.patched(False),
        # Without a dashboard the API server only gathers usage statistics, and it asks cloud metadata
        # addresses even when those are off.
        _start_api_server.patched(lambda *args, **options: None),
        # On one machine the autoscaler has nothing to do, and its process is a seventh of a start's CPU time.
        _start_monitor.patched(lambda node: None),
        # Under `uv run` Ray would copy the project and install it again for the workers.
        _uv_hook.patched(False),
    ):
        yield


def one_attempt_to_join() -> AbstractContextManager[Any]:
    return _join_attempts.patched(1)


def started_pids() -> list[int]:
    """The processes that this one's `ray.init` started."""
    return [info.process.pid for group in _node.get().all_processes.values() for info in group]


# Finding a Ray on this machine.

_read_address = _find("ray._private.utils:read_ray_address")
_find_flags = _find("ray._private.services:_find_address_from_flag")


def last_started_address() -> str | None:
    """What the latest `ray start` wrote down. One that was killed leaves its address behind."""
    address: str | None = _read_address(None)
    return address


def running_addresses() -> set[str]:
    return set(_find_flags("--gcs-address"))


# This process.

_worker = _find("ray._private.worker:global_worker")
_require("ray._private.worker:global_worker", "mode")
_find("ray._private.worker:connect", using="core_worker")
_require("ray._raylet:CoreWorker", "get_current_actor_should_exit")


def in_task_or_actor() -> bool:
    """On any thread. `get_task_id` answers only on the task's own, and warns in a job's driver."""
    return bool(_worker.mode == ray.WORKER_MODE)


def actor_is_exiting() -> bool:
    """Whether `ray.actor.exit_actor()` has been called."""
    return bool(_worker.core_worker.get_current_actor_should_exit())


# The head's tables, and metrics.

HEAD_RESOURCE: str = _find("ray._common.constants:HEAD_NODE_RESOURCE_NAME")

_own_store = _find("ray.experimental.internal_kv:internal_kv_get_gcs_client")
_own_tables = _find("ray._private.state:state._connect_and_get_accessor")
_load_token = _find("ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled")
_Client = _find("ray._raylet:GcsClient")
_require("ray._raylet:InnerGcsClient", "internal_kv_keys", "internal_kv_multi_get", "cluster_id")
_require("ray._raylet:InnerGcsClient", "internal_kv_put", "internal_kv_del")
_options = _find("ray._raylet:GcsClientOptions.create")
_Accessor = _find("ray._raylet:GlobalStateAccessor")
_require("ray._raylet:GlobalStateAccessor", "connect", "get_node_table", "get_worker_info")
_ProcessRow = _find("ray.core.generated.gcs_pb2:WorkerTableData")
_require("ray.core.generated.gcs_pb2:WorkerTableData", "IS_ALIVE_FIELD_NUMBER", "WORKER_ADDRESS_FIELD_NUMBER")
_require("ray.core.generated.common_pb2:Address", "NODE_ID_FIELD_NUMBER")
_record = _find("ray.util.metrics:Counter._record")


class Store(NamedTuple):
    """One namespace of the head's key-value store. Each call may take `seconds`."""

    client: Any
    namespace: bytes
    seconds: float

    @classmethod
    def own(cls, namespace: bytes, seconds: float) -> "Store":
        """In the Ray that this process is connected to."""
        return cls(_own_store(), namespace, seconds)

    def all_keys(self) -> list[bytes]:
        return list(self.client.internal_kv_keys(b"", self.namespace, self.seconds))

    def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        return dict(self.client.internal_kv_multi_get(keys, self.namespace, self.seconds)) if keys else {}

    def put(self, key: bytes, value: bytes) -> None:
        self.client.internal_kv_put(key, value, True, self.namespace, self.seconds)

    def delete(self, key: bytes, *, prefix: bool = False) -> None:
        self.client.internal_kv_del(key, prefix, self.namespace, self.seconds)


class Tables(NamedTuple):
    """The head's tables of nodes and processes."""

    accessor: Any

    @classmethod
    def own(cls) -> "Tables":
        """In the Ray that this process is connected to."""
        return cls(_own_tables())

    def nodes(self) -> list[dict[str, Any]]:
        """As `ray.nodes()` gives them."""
        return list(self.accessor.get_node_table())

    def node_of(self, worker_id: str) -> str | None:
        """The id of a process's node, or None if Ray has been told that the process is dead."""
        data = self.accessor.get_worker_info(ray.WorkerID(bytes.fromhex(worker_id)))
        row = _ProcessRow.FromString(data or b"")
        return row.worker_address.node_id.hex() if row.is_alive else None


def connect_to_head(address: str, namespace: bytes, seconds: float) -> tuple[Store, Tables]:
    """Unlike `ray.init`, this starts no job and needs no node on this machine."""
    _load_token(create_token_if_missing=False)
    client = _Client(address=address)
    accessor = _Accessor(_options(address, client.cluster_id.hex(), False, False))
    if not accessor.connect():
        raise ConnectionError("it refused the connection")
    return Store(client, namespace, seconds), Tables(accessor)


def add_to_counter(counter: Any, amount: int, labels: dict[str, str]) -> None:
    """Unlike `Counter.inc`, it takes 0."""
    _record(counter, amount, labels)


# For one command each.


def least_object_store_bytes() -> int:
    """Ray shrinks its default object store to fit /dev/shm, but not below this."""
    share = _find("ray._private.ray_constants:DEFAULT_OBJECT_STORE_MEMORY_PROPORTION")
    floor = _find("ray._private.ray_constants:REQUIRE_SHM_SIZE_THRESHOLD")
    return int(min(share * _find("ray._private.utils:estimate_available_memory")(), floor))


class NodeStarter:
    """Starts nodes as this process's children, which `ray start` cannot do quietly. For a local cluster."""

    def __init__(self) -> None:
        self._node_class = _find("ray._private.node:Node")
        self._parameters = _find("ray._private.parameter:RayParams")
        self._write_address = _find("ray._private.utils:write_ray_address")
        self.system_bytes: int = _find("ray._common.utils:get_system_memory")()
        self.dashboard_error: ImportError | None = _find(
            "ray._private.utils:get_dashboard_dependency_error"
        )()
        _require("ray._private.node:Node", "gcs_address", "webui_url", "dead_processes")

    def start_head(self, around_api_server: AbstractContextManager[Any], **parameters: Any) -> "Head":
        start_api_server = _start_api_server.get()

        def surrounded(*args: Any, **options: Any) -> None:
            with around_api_server:
                start_api_server(*args, **options)

        with _start_api_server.patched(surrounded):
            # The head of any other kind of cluster reports to Ray's makers that usage statistics are off.
            node = self._node_class(
                self._parameters(**parameters), head=True, shutdown_at_exit=False, ray_init_cluster=True
            )
        self._write_address(node.gcs_address)
        return Head(node.gcs_address, node.webui_url, lambda: [name for name, _ in node.dead_processes()])

    def start_node(self, **parameters: Any) -> None:
        self._node_class(self._parameters(**parameters), shutdown_at_exit=False)


class Head(NamedTuple):
    address: str
    dashboard: str
    dead_processes: Callable[[], list[str]]
