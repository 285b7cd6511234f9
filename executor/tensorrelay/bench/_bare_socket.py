"""A bare TCP connection between two of Ray's actors, as the peer of a large copy between nodes."""

import os
import secrets
import socket
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from tensorrelay.bench._measure import check

_PATIENCE_SECONDS = 10


class SocketEnd:
    """An actor that holds an array, and sends it or receives into it with no copy and no framing."""

    _held: NDArray[Any]

    def hold(self, array: NDArray[Any]) -> None:
        self._held = np.array(array)

    def held(self, _: object = None) -> NDArray[Any]:
        return self._held

    def listen(self) -> tuple[str, int]:
        address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self._listener.settimeout(_PATIENCE_SECONDS)
        return address, self._listener.getsockname()[1]

    def accept(self, word: bytes, copies: int) -> None:
        with self._listener, self._listener.accept()[0] as stream:
            stream.settimeout(_PATIENCE_SECONDS)
            if stream.recv(len(word)) != word:
                raise ConnectionError("a stranger connected")
            stream.settimeout(None)
            for count in 1, copies:
                for _ in range(count):
                    stream.recv_into(self._held.data.cast("B"), 0, socket.MSG_WAITALL)
                stream.sendall(b"\0")

    def send(self, address: tuple[str, int], word: bytes, copies: int) -> float:
        """Seconds a copy, after one that opens TCP's window."""
        with socket.create_connection(address, _PATIENCE_SECONDS) as stream:
            stream.settimeout(None)
            stream.sendall(word)
            for count in 1, copies:
                began = time.perf_counter()
                for _ in range(count):
                    stream.sendall(self._held.data)
                stream.recv(1)
            return (time.perf_counter() - began) / copies


def is_allowed() -> bool:
    """Not where all traffic has to be encrypted, or to keep to some ports."""
    uses_tls = os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")
    return not (uses_tls or os.environ.get("TENSORRELAY_PORTS"))


def copy_seconds(ends: Sequence[Any], host: NDArray[Any], copies: int) -> float:
    (sender, receiver), word = ends, secrets.token_bytes(16)
    ray.get([sender.hold.remote(host), receiver.hold.remote(np.zeros_like(host))])
    sent = sender.send.remote(receiver.listen.remote(), word, copies)
    taken, _ = ray.get([sent, receiver.accept.remote(word, copies)])
    check(np.array_equal(ray.get(receiver.held.remote()), host), "The bare socket")
    return float(taken)
