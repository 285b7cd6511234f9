"""What the driver's and the worker's ends of their link share.

A link has two paths. Ray calls always work, and a connection is used while there is one. Messages are
numbered, so the two may be mixed freely: Ray carries a message that may hold an ObjectRef, and whatever was
not acknowledged when a connection broke.
"""

import io
import pickle
import struct
from collections import deque
from typing import Any

from tensorrelay_workers.comm.connection import ACK_BYTES, FRAME_WEIGHT, Connection
from tensorrelay_workers.comm.sockets import describe
from tensorrelay_workers.engine.session import Envelope, Session
from tensorrelay_workers.protocol.messages import Encoded
from tensorrelay_workers.protocol.payload import ArrayPayload

_HEAD = struct.Struct("<qq?")
"""An envelope's numbers, and whether the body is a pickle."""
_NO_MESSAGE = -1


class Link:
    """The driver's is also used on its callers' threads. If Ctrl-C stops a read or a write, the connection
    counts as broken, so nothing is lost."""

    def __init__(self) -> None:
        self.session = Session()
        self.connection: Connection | None = None
        self.fault = ""
        """Why the connection is of no more use. The link's owner is then to `drop` it."""
        self.by_call: deque[Envelope] = deque()
        """What Ray is to carry."""
        self._unacknowledged = 0

    def send(self, number: int, message: Encoded) -> None:
        body = None
        if self.connection is not None:
            body = _pickled(*message) if isinstance(message, tuple) else message
        if body is not None and self._write(number, body is not message, body):
            self.session.keep(number, message)
        else:
            self.by_call.append(Envelope(number, self.session.taken, message))

    def read(self) -> None:
        """Puts what the connection has brought in the session."""
        if self.connection is None or self.fault:
            return
        self.fault = "a read was interrupted"
        try:
            frames = self.connection.receive()
        except OSError as error:
            self.fault = describe(error)
            return
        for head, body in frames:
            number, acked, is_pickled = _HEAD.unpack(head)
            self.session.receive(number, acked, _unpickled(body) if is_pickled else bytes(body))
            if number != _NO_MESSAGE:
                self._unacknowledged += len(body) + FRAME_WEIGHT
        self.fault = ""

    def acknowledge(self) -> None:
        """Once the other end is keeping much."""
        if self._unacknowledged > ACK_BYTES:
            self._write(_NO_MESSAGE, False, b"")

    def drop(self) -> None:
        """Closes the connection, and leaves what it may have lost to Ray."""
        connection, self.connection, self.fault = self.connection, None, ""
        if connection is not None:
            connection.close()
        self.by_call += self.session.unacknowledged()

    def _write(self, number: int, is_pickled: bool, body: bytes) -> bool:
        if self.connection is None or self.fault:
            return False
        self.fault = "a write was interrupted"
        try:
            self.connection.send(_HEAD.pack(number, self.session.taken, is_pickled), body)
        except OSError as error:
            self.fault = describe(error)
            return False
        self.fault, self._unacknowledged = "", 0
        return True


class _OwnTypesOnly(pickle.Pickler):
    """Anything else could be or hold an ObjectRef or an actor's handle, which Ray has to count."""

    def reducer_override(self, value: Any) -> Any:
        if not getattr(value, "__module__", "").startswith("tensorrelay_workers."):
            raise pickle.PicklingError
        return NotImplemented


def _pickled(data: bytes, attachments: list[Any]) -> bytes | None:
    """None if only Ray can carry it."""
    # Results are mostly arrays, and a tuple pickles in a fraction of a dataclass's time.
    arrays = [
        (each.dtype, each.shape, each.data)
        for each in attachments
        if type(each) is ArrayPayload and type(each.data) is bytes
    ]
    if len(arrays) == len(attachments):
        return pickle.dumps((data, arrays, None), 5)
    file = io.BytesIO()
    try:
        _OwnTypesOnly(file, 5).dump((data, None, attachments))
    except Exception:
        return None
    return file.getvalue()


def _unpickled(body: bytes) -> Encoded:
    data, arrays, attachments = pickle.loads(body)
    return data, attachments or [ArrayPayload(*each) for each in arrays]
