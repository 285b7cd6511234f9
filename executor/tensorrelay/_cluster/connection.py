"""This process's connection to Ray: the user's own, one to a running cluster, or an embedded Ray.

What an executor opened, the last executor to close ends. Once a `token.ref` has been handed out it
stays open until the process exits instead, as an ObjectRef is valid only while its Ray lives.
"""

import atexit
import contextlib
import logging
import os
import re
import socket
import threading
from collections.abc import Collection
from typing import Any

import ray
from ray.exceptions import RayError

from tensorrelay._cluster import embedded
from tensorrelay._cluster.embedded import quiet
from tensorrelay._cluster.session import Session
from tensorrelay_workers.actors import ray_internals
from tensorrelay_workers.protocol.errors import UsageError

JOIN_SECONDS = 10
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"
"""The fourth byte of what any gRPC server answers to the greeting."""


class _Opened:
    """A connection that an executor made."""

    def __init__(self, session: Session, keeper: threading.Thread | None = None) -> None:
        self.session = session
        self.keeper = keeper
        self.pinned = False


_lock = threading.RLock()
_opened: _Opened | None = None
_users: set[object] = set()


def acquire(address: str | None, user: object) -> Session:
    global _opened
    with _lock:
        with ray_internals.shutdown_lock:
            running = Session.current() if ray.is_initialized() else None
            if running is not None and address not in (None, "auto", "local"):
                _require_same(address)
        if _opened is not None and _opened.session is not running:
            _disconnect()  # The user has shut it down.
        if running is None:
            address = address or os.environ.get("RAY_ADDRESS") or _started_here()
            _opened = _Opened(*embedded.start()) if address in (None, "local") else _join(address)
            running = _opened.session
            atexit.register(_disconnect)
        _users.add(user)
        return running


def release(session: Session, user: object) -> None:
    _users.discard(user)
    # A shutdown that is stopping the user holds Ray's lock, which whoever holds ours may be waiting for.
    if not session.ending:
        with _lock:
            if not _users and _opened is not None and not _opened.pinned:
                _disconnect()


def is_embedded() -> bool:
    return _opened is not None and _opened.keeper is not None


def pin() -> None:
    if _opened is not None:
        _opened.pinned = True


def named(address: str | None) -> str | None:
    """The cluster that an argument, RAY_ADDRESS or a `ray start` on this machine names, if any does."""
    address = address or os.environ.get("RAY_ADDRESS")
    return _started_here() if address in (None, "", "auto", "local") else address


def _started_here() -> str | None:
    """The address of a `ray start` on this machine, if it still runs."""
    address = ray_internals.last_started_address()
    return address if address and address in running_here() else None


def running_here() -> Collection[str]:
    return ray_internals.running_addresses()


def _require_same(address: str) -> None:
    current = ray.get_runtime_context().gcs_address
    host, _, port = address.rpartition(":")
    if address == current or (host in _LOOPBACK and current == f"{ray.util.get_node_ip_address()}:{port}"):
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
    address = re.sub("^localhost:", "127.0.0.1:", address)
    # Ray swaps a loopback address for this machine's outward one, where such a cluster does not listen.
    on_loopback = address.startswith("127.0.0.1:") and address in running_here()
    try:
        if address != "auto":
            knock(address)
        with quiet() if on_loopback else contextlib.nullcontext(), ray_internals.one_attempt_to_join():
            ray.init(address=address, logging_level=logging.ERROR)
    except UsageError:
        raise
    except (OSError, ValueError, RayError) as error:
        raise UsageError(
            f"Executor: cannot join the Ray at {address}: {error}. Give the host:port that `ray start` "
            "printed, or leave out both address and RAY_ADDRESS to run on this machine"
        ) from error
    return _Opened(Session.current())


def knock(address: str) -> None:
    """Ray takes most of a minute, for each try, to find that an address is wrong."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise ValueError("it is not a host:port")
    with socket.create_connection((host.strip("[]"), int(port)), JOIN_SECONDS) as server:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            server.sendall(_HTTP2_GREETING)
            if server.makefile("rb").read(4)[3:] != _HTTP2_SETTINGS:
                raise ValueError("what listens there is not Ray's head, though it may be its dashboard")


def _disconnect() -> None:
    global _opened
    with _lock:
        opened, _opened = _opened, None
        atexit.unregister(_disconnect)
        if opened is not None:
            with ray_internals.shutdown_lock:
                if not opened.session.ending:
                    ray.shutdown()
            if opened.keeper is not None:
                opened.keeper.join()
