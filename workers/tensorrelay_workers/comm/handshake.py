"""How the two ends of a new connection prove that they belong to one executor.

Each end proves the executor's secret by an HMAC over both ends' nonces and identities, so a proof is of no
use on another connection, to another worker or in the other direction. The three messages have fixed sizes.
Until its proof has been checked, nothing that the other end sends is decoded, and at most 56 bytes are read.
"""

import hmac
import os
import secrets
import socket
from collections.abc import Generator
from typing import Any, NamedTuple

from tensorrelay_workers.comm.reactor import READ, WRITE
from tensorrelay_workers.comm.tls import Tls

DRIVER = 0
"""Its identity. A worker's is its incarnation."""

_NONCE, _IDENTITY, _PROOF = 16, 8, 32

Steps = Generator[int, None, Any]
"""Yields each event that it has to wait for."""


class Credentials(NamedTuple):
    secret: bytes
    identity: int

    def __repr__(self) -> str:
        return f"Credentials(identity={self.identity})"


class Handshake:
    """Either side's steps give the identity that the other end has proved, or raise OSError."""

    def __init__(self, stream: Any, own: Credentials, tls: Tls | None) -> None:
        self.stream = stream
        self.descriptor: int = stream.fileno()
        self._own = own
        self._tls = tls

    def as_dialler(self, identity: int) -> Steps:
        yield WRITE
        if code := self.stream.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        yield from self._secure(is_server=False)
        challenge = yield from self._read(_NONCE)
        claim = secrets.token_bytes(_NONCE) + _packed(self._own.identity)
        yield from self._write(claim + self._proof(b"dial", challenge, claim, identity))
        proof = yield from self._read(_PROOF)
        if not hmac.compare_digest(proof, self._proof(b"take", challenge, claim, identity)):
            raise PermissionError("what listens there does not know the executor's secret")
        return identity

    def as_listener(self) -> Steps:
        yield from self._secure(is_server=True)
        challenge, identity = secrets.token_bytes(_NONCE), self._own.identity
        yield from self._write(challenge)
        answer = yield from self._read(_NONCE + _IDENTITY + _PROOF)
        claim, proof = answer[:-_PROOF], answer[-_PROOF:]
        if not hmac.compare_digest(proof, self._proof(b"dial", challenge, claim, identity)):
            raise PermissionError
        yield from self._write(self._proof(b"take", challenge, claim, identity))
        return int.from_bytes(claim[_NONCE:], signed=True)

    def _proof(self, role: bytes, challenge: bytes, claim: bytes, listener: int) -> bytes:
        return hmac.digest(self._own.secret, role + challenge + claim + _packed(listener), "sha256")

    def _secure(self, *, is_server: bool) -> Steps:
        if self._tls is not None:
            self.stream = self._tls.wrap(self.stream, is_server=is_server)
            while event := self.stream.shake_hands():
                yield event

    def _write(self, data: bytes) -> Steps:
        while data:
            try:
                data = data[self.stream.send(data, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                yield WRITE

    def _read(self, nbytes: int) -> Generator[int, None, bytes]:
        data = b""
        while len(data) < nbytes:
            try:
                more = self.stream.recv(nbytes - len(data))
            except BlockingIOError:
                yield READ
                continue
            if not more:
                raise ConnectionResetError("the other end hung up during the handshake")
            data += more
        return data


def _packed(identity: int) -> bytes:
    return identity.to_bytes(_IDENTITY, signed=True)
