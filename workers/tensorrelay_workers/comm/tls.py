"""TLS with Ray's own certificates, wherever Ray uses it."""

import os
import socket
import ssl
from collections.abc import Callable
from typing import Any, TypeVar

from tensorrelay_workers.comm.reactor import READ, WRITE

_FILES = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")
_RECORDS = 256 << 10
"""The most that one write encrypts."""

_Result = TypeVar("_Result")


def is_required() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


class Tls:
    """Each end must show a certificate of Ray's authority. The executor's secret then says who it is."""

    def __init__(self) -> None:
        """Raises OSError if the certificates cannot be loaded."""
        if missing := [name for name in _FILES if not os.environ.get(name)]:
            raise OSError(f"Ray uses TLS, but {missing[0]} is not set")
        certificate, key, authority = (os.environ[name] for name in _FILES)
        self._client, self._server = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER))
        for context in self._client, self._server:
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            try:
                context.load_cert_chain(certificate, key, password=b"")
                context.load_verify_locations(authority)
            except OSError as error:
                raise OSError(f"Ray uses TLS, but its certificates cannot be loaded: {error}") from error
        self._server.num_tickets = 0

    def wrap(self, plain: Any, *, is_server: bool) -> "TlsSocket":
        context = self._server if is_server else self._client
        return TlsSocket(context.wrap_socket(plain, server_side=is_server, do_handshake_on_connect=False))


class TlsSocket:
    """Gives an SSLSocket the manners of a plain one that does not block."""

    def __init__(self, stream: ssl.SSLSocket) -> None:
        self._stream = stream
        self.fileno, self.pending, self.close = stream.fileno, stream.pending, stream.close

    def shake_hands(self) -> int:
        """Gives the event to wait for before the next try, or 0 when it is done."""
        try:
            self._stream.do_handshake()
        except ssl.SSLWantReadError:
            return READ
        except ssl.SSLWantWriteError:
            return WRITE
        return 0

    def send(self, data: Any, flags: int, /) -> int:
        return _without_blocking(self._stream.send, data[:_RECORDS])

    def sendmsg(self, buffers: Any, ancillary: Any, flags: int, /) -> int:
        return self.send(buffers[0], flags)

    def recv(self, nbytes: int, /) -> bytes:
        return _without_blocking(self._stream.recv, nbytes)

    def recv_into(self, buffer: Any, /) -> int:
        return _without_blocking(self._stream.recv_into, buffer)

    def shutdown(self, how: int, /) -> None:
        # SSLSocket's own would leave a socket that goes on in the clear.
        socket.socket.shutdown(self._stream, how)


def _without_blocking(call: Callable[[Any], _Result], argument: Any) -> _Result:
    try:
        return call(argument)
    except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
        raise BlockingIOError from None
