"""The sockets under a connection: TCP between nodes, and on a node Unix sockets, which have no port."""

import errno
import os
import socket
from typing import Any, NamedTuple, Protocol

from tensorrelay_workers.protocol.errors import UsageError

PORTS_VARIABLE = "TENSORRELAY_PORTS"
ANY_PORT = range(1)
SILENCE_SECONDS = 10
"""A connection whose other end acknowledges nothing for this long is broken."""
LOCAL = "\0"
"""Starts the name of a Unix socket that has no file, so that a kill leaves nothing behind."""


def parse_ports(text: str | None) -> range:
    """The value of PORTS_VARIABLE. An empty range forbids listening."""
    if not (text := (text or "").strip()):
        return ANY_PORT
    if text.lower() == "none":
        return range(0)
    ends = [each.strip() for each in text.split("-")]
    are_numbers = len(ends) <= 2 and all(each.isdecimal() and len(each) <= 5 for each in ends)
    if not (are_numbers and 0 < int(ends[0]) <= int(ends[-1]) < 1 << 16):
        raise UsageError(
            f"{PORTS_VARIABLE} must be a range of ports such as 20000-20099, or none, got {text!r:.80}"
        )
    return range(int(ends[0]), int(ends[-1]) + 1)


class Endpoint(NamedTuple):
    host: str
    port: int = 0

    @property
    def is_local(self) -> bool:
        return self.host.startswith(LOCAL)

    def __str__(self) -> str:
        if self.is_local:
            return "its Unix socket"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Sockets(Protocol):
    """Each raises OSError. No socket blocks."""

    def listen(self, host: str, ports: range) -> tuple[Any, Endpoint]: ...

    def accept(self, listener: Any) -> Any: ...

    def connect(self, endpoint: Endpoint) -> Any:
        """The socket becomes writable when it has connected or failed."""


class SystemSockets:
    def listen(self, host: str, ports: range) -> tuple[socket.socket, Endpoint]:
        for port in ports:
            endpoint = Endpoint(host, port)
            listener = _socket(endpoint)
            try:
                # The port of a worker that has just died is free for its replacement.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(_address(endpoint))
                listener.listen(socket.SOMAXCONN)
            except OSError as error:
                listener.close()
                if error.errno != errno.EADDRINUSE:
                    raise OSError(f"cannot listen on {endpoint}: {error.strerror or error}") from error
            else:
                return listener, endpoint if endpoint.is_local else Endpoint(host, listener.getsockname()[1])
        raise OSError(f"every port from {ports[0]} to {ports[-1]} is taken on {host}")

    def accept(self, listener: socket.socket) -> socket.socket:
        return _tuned(listener.accept()[0])

    def connect(self, endpoint: Endpoint) -> socket.socket:
        stream = _tuned(_socket(endpoint))
        try:
            if (code := stream.connect_ex(_address(endpoint))) not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
        except OSError:
            stream.close()
            raise
        return stream


def _address(endpoint: Endpoint) -> Any:
    return endpoint.host if endpoint.is_local else tuple(endpoint)


def _socket(endpoint: Endpoint) -> socket.socket:
    internet = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    made = socket.socket(socket.AF_UNIX if endpoint.is_local else internet)
    made.setblocking(False)
    return made


def _tuned(stream: socket.socket) -> socket.socket:
    stream.setblocking(False)
    if stream.family == socket.AF_UNIX:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)  # Or as much as the system allows.
        return stream
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # The kernel notices a cut link, so an idle executor needs no heartbeat.
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_USER_TIMEOUT, int(SILENCE_SECONDS * 1000)),
        (socket.TCP_KEEPIDLE, 15),
        (socket.TCP_KEEPINTVL, 5),
    ):
        stream.setsockopt(socket.IPPROTO_TCP, option, value)
    return stream


def describe(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
