"""Frames over a stream socket that never blocks. A large body goes from buffer to buffer."""

import contextlib
import itertools
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from tensorrelay_workers.comm.reactor import READ, WRITE, Handler, Reactor

SMALL = 64 << 10
"""A body up to this size is copied, so that one system call moves several frames."""
SLICE_BYTES = 4 << 20
"""What one call moves before the loop gets to look at other things."""
ACK_BYTES = 1 << 20
"""A sender keeps each frame until it is acknowledged. Acknowledgements ride on frames that go the other way,
and go alone only once it is keeping this much."""
FRAME_WEIGHT = 4096
"""What a frame counts for besides its body, so that few small ones are kept too."""

_LENGTHS = struct.Struct("<IQ")
"""Of a frame's head and its body."""
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))

Frame = tuple[bytes, Any]
"""A head, and a body: bytes, or if it is large a memoryview."""
_Read = TypeVar("_Read", bytes, int)


class Socket(Protocol):
    """A non-blocking socket, plain or under TLS."""

    def fileno(self) -> int: ...

    def send(self, data: Any, flags: int, /) -> int: ...

    def sendmsg(self, buffers: Any, ancillary: Any, flags: int, /) -> int: ...

    def recv(self, nbytes: int, /) -> bytes: ...

    def recv_into(self, buffer: Any, /) -> int: ...

    def shutdown(self, how: int, /) -> None: ...

    def close(self) -> None: ...


class Connection:
    """Any method but `close` raises OSError once it is broken."""

    def __init__(self, stream: Socket, kind: str) -> None:
        self.kind = kind
        """`unix`, `tcp` or `tls`."""
        self._socket = stream
        self._descriptor = stream.fileno()
        self._buffered: Callable[[], int] | None = getattr(stream, "pending", None)
        """Under TLS, the bytes that have been decrypted and not read, which wake nobody."""
        self.place: Callable[[bytes], memoryview | None] = lambda head: None
        """Gives the memory for the large body that follows a head, if it has a place to go."""
        self.backlog: deque[memoryview] = deque()
        self._reactor: Reactor | None = None
        self._is_closed = False

        self._data = b""
        """What has been read of the next frame."""
        self.head: bytes | None = None
        """Of the frame whose large body is on its way."""
        self._body, self._filled = memoryview(b""), 0

    def start(self, reactor: Reactor, ready: Handler) -> None:
        """`ready` is to call `receive`."""
        self._reactor, self._ready = reactor, ready
        self._watch()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            if self._reactor is not None:
                self._reactor.unwatch(self._descriptor)
            # A child that the user has forked would keep it open.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self.backlog.clear()
            self._data, self.head, self._body = b"", None, memoryview(b"")

    def _watch(self) -> None:
        if self._reactor is not None:
            self._reactor.watch(self._descriptor, READ | WRITE * bool(self.backlog), self._ready)

    # Sending

    def send(self, head: bytes, *body: Any) -> None:
        """The pieces of a large body are not copied, and must keep their values while in the backlog."""
        length, was_idle = sum(map(len, body)), not self.backlog
        start = _LENGTHS.pack(len(head), length) + head
        if length > SMALL:
            self.backlog += (memoryview(piece) for piece in (start, *body) if len(piece))
        else:
            frame, sent = b"".join((start, *body)), 0
            if was_idle:
                try:  # noqa: SIM105
                    sent = self._socket.send(frame, _NO_SIGNAL)
                except BlockingIOError:
                    pass
                if sent == len(frame):
                    return
            self.backlog.append(memoryview(frame)[sent:])
        if was_idle:
            self._write()
            if self.backlog:
                self._watch()

    def detach(self, memory: Any) -> None:
        """Copies what the backlog has of one piece of a body."""
        self.backlog = deque(memoryview(bytes(each)) if each.obj is memory else each for each in self.backlog)

    def _write(self) -> None:
        backlog, budget = self.backlog, SLICE_BYTES
        while backlog and budget > 0:
            try:
                sent = self._socket.sendmsg(list(itertools.islice(backlog, 64)), (), _NO_SIGNAL)
            except BlockingIOError:
                return
            budget -= sent
            while backlog and sent >= len(backlog[0]):
                sent -= len(backlog.popleft())
            if sent:
                backlog[0] = backlog[0][sent:]

    # Receiving

    def receive(self) -> list[Frame]:
        """Sends more of the backlog, and gives the frames that have come whole."""
        if self.backlog:
            self._write()
            if not self.backlog:
                self._watch()
        frames: list[Frame] = []
        try:
            while True:
                if self.head is None:
                    self._split(self._data + _unless_ended(self._socket.recv(SMALL)), frames)
                else:
                    self._fill(self.head, frames)
                if self._buffered is None or not self._buffered():
                    break
        except BlockingIOError:
            pass
        return frames

    def redirect(self, memory: memoryview | None) -> None:
        """Moves the body that is on its way to other memory, or with None to the connection's own."""
        memory = memory or _fresh(len(self._body))
        memory[: self._filled] = self._body[: self._filled]
        self._body = memory

    def _split(self, data: bytes, frames: list[Frame]) -> None:
        at, size = 0, len(data)
        while (start := at + _LENGTHS.size) <= size:
            head, length = _LENGTHS.unpack_from(data, at)
            middle = start + head
            if middle + length <= size:
                at = middle + length
                frames.append((data[start:middle], data[middle:at]))
                continue
            if length > SMALL and middle <= size:
                self.head, self._filled, at = data[start:middle], size - middle, size
                self._body = self.place(self.head) or _fresh(length)
                self._body[: self._filled] = memoryview(data)[middle:]
            break
        self._data = data[at:]

    def _fill(self, head: bytes, frames: list[Frame]) -> None:
        body, end = self._body, self._filled + SLICE_BYTES
        while self._filled < min(len(body), end):
            self._filled += _unless_ended(self._socket.recv_into(body[self._filled :]))
        if self._filled == len(body):
            frames.append((head, body))
            self.head, self._body = None, memoryview(b"")


def _unless_ended(read: _Read) -> _Read:
    if not read:
        raise ConnectionResetError("the other end closed the connection")
    return read


def _fresh(nbytes: int) -> memoryview:
    """Unlike a bytearray, it is not cleared first."""
    return np.empty(nbytes, np.uint8).data
