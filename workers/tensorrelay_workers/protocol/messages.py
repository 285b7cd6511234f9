"""The two messages, a batch from the driver and the report that answers it, and their msgpack codec.

Payloads and failures ride beside the msgpack as attachments, so that Ray sees the ObjectRefs in them
and the msgpack stays small.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgpack

from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Payload

MAX_MESSAGE_BYTES = 256 << 20

Message = tuple[bytes, list[Any]]

Instruction = tuple[int, Any, Any, Any, Sequence[int], int, str]
"""(op id, packed signature, buffer ids, args, op ids on this worker to follow, gate count, site).

Op ids rise along a lane. An id of 0 makes it a note, (0, Note, ids, ...), which has no token.
A gate is something from outside the worker, and is opened by a control.
"""


class Note(enum.IntEnum):
    FREE = 0
    """No handle to these buffers is left."""
    FORGET = 1
    """No later instruction follows these failed ops."""


def note(kind: Note, ids: Sequence[int]) -> Instruction:
    return (0, kind, ids, None, (), 0, "")


class Control(enum.IntEnum):
    """(Control, op id, gate, value). Controls overtake instructions that are queued on either side."""

    OPEN = 0
    """Opens one gate with a payload, a failure or None. The first to arrive counts."""
    ABORT = 1
    """Fails the op unless it has started."""
    WANT = 2
    """Someone waits for the op, so its completion is to be reported without delay."""


class Batch(NamedTuple):
    seq: int
    acked: int
    """How many reports the driver has taken in."""
    wants_progress: bool
    """Whether a rise in `Report.admitted` is worth a report by itself."""
    controls: Sequence[tuple[int, int, int, Any]]
    instructions: Sequence[Instruction]


class Report(NamedTuple):
    admitted: int
    """How many instructions the worker has run or set aside, since it started."""
    done: Sequence[int]
    results: Sequence[tuple[int, Payload]]
    failed: Sequence[tuple[int, Failure]]
    asking: Sequence[int]
    """Metered ops that lack only their first gate."""


_Kind = TypeVar("_Kind", Batch, Report)
_FIELDS: dict[type, tuple[type, ...]] = {
    Batch: (int, int, bool, tuple, tuple),
    Report: (int, tuple, tuple, tuple, tuple),
}


def encode(message: Batch | Report) -> Message:
    attachments: list[Any] = []

    def attach(value: Any) -> Any:
        attachments.append(value)
        return msgpack.ExtType(0, (len(attachments) - 1).to_bytes(4))

    return msgpack.packb(message, default=attach), attachments


def decode(kind: type[_Kind], message: Message) -> _Kind:
    data, attachments = message
    what = kind.__name__.lower()
    fields = canonical.unpack_flat(
        data, what, max_bytes=MAX_MESSAGE_BYTES, ext_hook=lambda _, index: attachments[int.from_bytes(index)]
    )
    if not isinstance(fields, tuple) or tuple(map(type, fields)) != _FIELDS[kind]:
        raise UsageError(f"{what}: expected the fields {', '.join(kind._fields)}")
    return kind(*fields)
