"""A batch from the driver, a worker's report, messages between workers, and their msgpack codec.

Payloads and failures ride beside the msgpack as attachments, so that Ray sees the ObjectRefs in them
and the msgpack stays small.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgpack

from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.payload import Payload

MAX_MESSAGE_BYTES = 256 << 20

Encoded = bytes | tuple[bytes, list[Any]]
"""Bare bytes when there is no attachment: Ray passes those without pickling."""

Instruction = tuple[int, Sequence[int], Any, Sequence[int], int, int]
"""(packed signature, buffer ids, args, op ids on this worker to follow, count of externals, site).

The signature and the site, which repeat, are numbers that a NAME note has given them.
An external dependency is resolved by a control or a peer's message.

Each has an op id, and those rise along a queue. An id of 0 or less marks a note, (Note, ids, value, ...),
which has no token.
"""


class Note(enum.IntEnum):
    FREE = 0
    """No handle to these buffers is left."""
    FORGET = 1
    """No later instruction follows these failed ops."""
    NAME = 2
    """From here on, these numbers stand for the value."""
    RUN = 3
    """Stands for the instructions of a template (see template.py). Its op id is minus their count."""
    UNNAME = 4
    """No number stands for anything any more."""


class Control(enum.IntEnum):
    """(Control, op id, external, value). Controls overtake instructions that are queued on either side."""

    RESOLVE = 0
    """Resolves an external dependency with a payload, a failure or None. The first to arrive counts."""
    ABORT = 1
    """Fails the op unless it has started."""
    WANT = 2
    """Someone waits for the op, so its completion is to be reported without delay."""
    POLL = 3
    """Asks a collective's rank to say, under `Report.stalled`, when it has started."""
    BREAK = 4
    """Fails a collective's rank even if it has started."""
    PEER = 5
    """For no op: the value is the address of the worker whose index is in the external's place, or None."""
    ASK = 6
    """For no op: a `Question` is in the external's place, and its answer is the result for that id."""
    GIVE_UP = 7
    """Answers `Report.starved`: an earlier op may be waiting on the user."""


class Batch(NamedTuple):
    wants_progress: bool
    """Whether a rise in `Report.admitted` is worth a report by itself."""
    controls: Sequence[tuple[int, int, int, Any]]
    op_ids: Sequence[int]
    instructions: Sequence[Any]
    """Each already packed when the batch is encoded; an `Instruction` when it is decoded."""


class Report(NamedTuple):
    admitted: int
    """How many instructions the worker has run or set aside, since it started."""
    done: Sequence[int]
    results: Sequence[tuple[int, Payload | tuple[str, Shape, bytes]]]
    """A small array comes as the fields of its `ArrayPayload`, which need no attachment."""
    failed: Sequence[tuple[int, Failure]]
    asking: Sequence[int]
    """Metered ops that lack only credit."""
    stalled: Sequence[tuple[int, Failure | None]] = ()
    """Collectives that cannot go on here, and why. None answers a poll."""
    starved: Sequence[int] = ()
    """Ops that have long been waiting for memory."""


class Message(NamedTuple):
    collective: int
    sender: int
    step: tuple[int, int]
    items: Sequence[int]
    payloads: Sequence[Any]
    """For each item its bytes, or a `Stored`."""


_Kind = TypeVar("_Kind", Batch, Report, Message)
_FIELDS: dict[type, tuple[str, list[type]]] = {
    Batch: ("batch", [bool, tuple, tuple, tuple]),
    Report: ("report", [int, tuple, tuple, tuple, tuple, tuple, tuple]),
    Message: ("message", [int, int, tuple, tuple, tuple]),
}


def count_ops(op_ids: Iterable[int]) -> int:
    return sum(1 if op_id > 0 else -op_id for op_id in op_ids)


def packer(attachments: list[Any]) -> Callable[[Any], bytes]:
    """Packs values, adding whatever msgpack does not know to `attachments`."""

    def attach(value: Any) -> Any:
        attachments.append(value)
        return msgpack.ExtType(0, (len(attachments) - 1).to_bytes(4))

    pack: Callable[[Any], bytes] = msgpack.Packer(default=attach, buf_size=1024).pack
    return pack


def encode_batch(batch: Batch, attachments: list[Any]) -> Encoded:
    """`attachments` are those of its instructions, and gains those of its controls."""
    wants_progress, controls, op_ids, instructions = batch
    # An empty array is one byte, the last; the packed instructions go in its place.
    head = packer(attachments)((wants_progress, controls, op_ids, ()))[:-1]
    data = b"".join((head, b"\xdd", len(instructions).to_bytes(4), *instructions))
    return (data, attachments) if attachments else data


def encode(fields: Report | Message) -> Encoded:
    attachments: list[Any] = []
    data = packer(attachments)(fields)
    return (data, attachments) if attachments else data


def decode(kind: type[_Kind], message: Encoded) -> _Kind:
    what, types = _FIELDS[kind]
    fields: Any
    if isinstance(message, tuple):
        data, attachments = message
        fields = canonical.unpack_flat(
            data, what, max_bytes=MAX_MESSAGE_BYTES, ext_hook=lambda _, at: attachments[int.from_bytes(at)]
        )
    else:
        fields = canonical.unpack_flat(message, what, max_bytes=MAX_MESSAGE_BYTES, ext_hook=_no_attachment)
    if type(fields) is not tuple or [*map(type, fields)] != types:
        raise UsageError(f"{what}: expected the fields {', '.join(kind._fields)}")
    return kind._make(fields)


def _no_attachment(*_: object) -> None:
    raise LookupError("it has no attachment")
