"""What the driver may ask a worker outside the order of its ops, and the answers."""

import enum
from typing import Any, NamedTuple

MAX_HELD = 100_000
"""A worker explains only this many held ops, the oldest, which keeps its answer prompt."""
MAX_SLICES = 200_000
"""A worker's timeline ends once it has this many spans and details."""
MOVES = ("spill", "fetch")
"""The details that are a buffer's move off the device, and back."""


class Question(enum.IntEnum):
    WAITS = 0
    """Answered by `Waits`."""
    START_TRACE = 1
    """Not answered."""
    END_TRACE = 2
    """Answered by a `Timeline`, or by None if there is no trace."""


class Lack(enum.IntEnum):
    """What keeps an op from running, or from ending."""

    EXTERNAL = 0
    """With its number."""
    BUFFER = 1
    """With the op that is using it."""
    AFTER = 2
    """With the op that it follows."""
    KERNEL = 3
    MEMORY = 4
    CREDIT = 5
    NOTHING = 6
    PEERS = 7
    """A rank that has started."""


class Waits(NamedTuple):
    admitted: int
    """The id of the latest op that the worker has looked at."""
    running: int
    """That of the slow op that it is in, or 0."""
    held: dict[int, tuple[Lack, int]]


class Span(NamedTuple):
    """An op, or one stretch of a collective's rank. Times are seconds on the worker's clock."""

    op: int
    kind: str
    began: float
    ended: float
    computing: float
    waiting: float
    """How much of a stretch went on kernels, and on blocking for a peer."""


class Detail(NamedTuple):
    """Something within a stretch, or beside the ops."""

    what: str
    name: str
    began: float
    ended: float


MessageKey = tuple[int, int, int, Any]
"""The collective or op that it is for, its sender, its receiver, and its step."""


class Timeline(NamedTuple):
    spans: list[Span]
    details: list[Detail]
    on_device: list[tuple[int, float, float]]
    """An op, and when a GPU began and ended it."""
    replayed: dict[str, float]
    """The seconds of each run of captured kernels."""
    sent: dict[MessageKey, float]
    taken: dict[MessageKey, float]
    sent_bytes: dict[int, int]
    """By op, the tensor data that it sent to other workers."""
    began: float
    ended: float
    is_cut_short: bool
    now: float
    epoch: float
    """What the wall clock showed when the worker's was 0."""
