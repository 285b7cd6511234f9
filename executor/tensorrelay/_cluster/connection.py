"""This process's connection to Ray: the user's own, one to a running cluster, or an embedded Ray.

What an executor opened, the last executor to close ends. Once a `token.ref` has been handed out it
stays open until the process exits instead, as an ObjectRef is valid only while its Ray lives.
"""

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

import psutil
import ray
import ray._private.node
import ray._private.ray_constants
import ray._private.services
import ray._private.utils

from tensorrelay_workers.protocol.errors import UsageError


class _Opened:
    """A connection that an executor made."""

    def __init__(self, processes: list[Any]) -> None:
        self.session = session()
        self.processes = processes
        self.pinned = False


_lock = threading.RLock()
_opened: _Opened | None = None
_users = 0


def session() -> Any:
    """Differs for each connection that this process makes, and is None between them."""
    with contextlib.suppress(AttributeError, AssertionError):  # Another thread is disconnecting.
        if ray.is_initialized():
            context = ray.get_runtime_context()
            return context.get_node_id(), context.get_job_id()
    return None


def acquire(address: str | None) -> None:
    global _opened, _users
    with _lock:
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS") or _started_here()
            _opened = _embed() if address in (None, "local") else _join(address)
            atexit.register(_disconnect)
        elif address not in (None, "auto", "local"):
            _require_same(address)
        _users += 1


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        if _users == 0 and _opened is not None and not _opened.pinned:
            _disconnect()


def pin() -> None:
    if _opened is not None:
        _opened.pinned = True


def _started_here() -> str | None:
    """The address of a `ray start` on this machine. One that was killed leaves its address behind."""
    address: str | None = ray._private.utils.read_ray_address(None)
    return address if address and address in ray._private.services.find_gcs_addresses() else None


def _require_same(address: str) -> None:
    current = ray.get_runtime_context().gcs_address
    with contextlib.suppress(ValueError):
        if current in (address, ray._private.services.canonicalize_bootstrap_address(address)):
            return
    raise UsageError(
        f"Executor: address is {address}, but this process is already connected to the Ray at {current}. "
        "Leave address out, or call ray.shutdown() first"
    )


def _join(address: Any) -> _Opened:
    if "://" in address:
        raise UsageError(
            f"Executor: {address} is not a cluster's host:port. Run on the cluster with `ray job submit`"
        )
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"Executor: cannot join the Ray at {address}: {error}") from error
    return _Opened([])


def _embed() -> _Opened:
    # Linux kills Ray's processes when the thread that started them ends, so this one never does.
    started: Future[_Opened] = Future()

    def keep() -> None:
        try:
            started.set_result(_start_quietly())
        except BaseException as error:
            started.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=keep, name="tensorrelay-ray", daemon=True).start()
    return started.result()


def _start_quietly() -> _Opened:
    with quiet():
        ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
    node: Any = ray._private.worker._global_node
    groups = node.all_processes.values()
    return _Opened([psutil.Process(info.process.pid) for group in groups for info in group])


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Makes a `ray.init` with no dashboard listen on loopback alone and contact nothing else.

    A patch fails loudly on a Ray that lacks its target, before anything has started.
    """
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    saved = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        with (
            # Binds to loopback and skips the look-up of an outward address. The variable tells Ray's own
            # processes; this one may have imported Ray already.
            mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
            # Without a dashboard the API server only gathers usage statistics, and it asks cloud metadata
            # addresses even when those are off.
            mock.patch.object(ray._private.node.Node, "start_api_server"),
        ):
            yield
    finally:
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _disconnect() -> None:
    global _opened
    with _lock:
        opened, _opened = _opened, None
        atexit.unregister(_disconnect)
        if opened is None or opened.session != session():
            return
        family = list(opened.processes)
        for process in opened.processes:
            with contextlib.suppress(psutil.Error):
                family += process.children(recursive=True)
        ray.shutdown()
        # Ray's agents and workers would notice in a few seconds, after this process may have gone.
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=2)
