"""The driver's record of a buffer: who holds it, who wrote it last, and what is pending on it."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.token import Token
from tensorrelay._ir.intervals import Interval, limits
from tensorrelay._ir.placement import workers_of
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.program import Loop
from tensorrelay._ir.spec import Spec
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Layout


class ReadOnly(enum.Enum):
    """Why nothing may write a buffer. The value is what a write is told."""

    ELEMENT = (
        "cannot write to an element such as x[3], or a number computed from one: that is a value, and "
        "writing it would not change x. Write to the view x[3, ...], assign x[3] = value, or take "
        "x[3].copy() for a tensor of its own"
    )
    WINDOWS = (
        "sliding windows along a split axis are read-only. Write to the tensor that they view, or to their "
        ".copy()"
    )


class Scope(Protocol):
    """A capture, as far as a buffer that was made in one needs to know it."""

    site: str


class Buffer:
    """Memory under one id on each of some workers. An id is never reused, on a replacement or anywhere.

    When the user takes a tensor's shards, its buffer gets *parts*, one for each worker, which from then on
    are held, written and freed by themselves. `from_shards` makes a buffer of parts that exist already.
    """

    __slots__ = (
        "capture",
        "freed",
        "halo",
        "handles",
        "id",
        "interval",
        "is_number",
        "is_reordered",
        "is_special",
        "later",
        "mask",
        "mirrors",
        "nbytes",
        "node",
        "parts",
        "pins",
        "queues",
        "read_only",
        "readers",
        "replicas",
        "token",
    )

    def __init__(
        self, buffer_id: int, mask: int, nbytes: int, queues: Sequence[CommandQueue], capture: Scope | None
    ) -> None:
        self.id = buffer_id
        """0 if its parts have different ids."""
        self.mask = mask
        self.nbytes = nbytes
        """The most that it takes on one worker."""
        self.queues = queues
        """Those of all workers when it was made, which tells the incarnations that hold it."""
        self.handles = 0
        """A handle changes this with no lock: Python does not switch threads within a `+=` of integers."""
        self.pins = 0
        """How many of those handles are held by graphs that write it."""
        self.freed = False
        self.node: Node | None = None
        """The op that is to fill it, while that is pending."""
        self.readers: dict[Node, None] = {}
        """The pending ops that read it. They keep it alive, as handles do."""
        self.token: Token[Any] | None = None
        """The latest write on all of its workers."""
        self.later: dict[int, Token[Any]] | None = None
        """Writes since then on only some of them."""
        self.halo = 0
        """As the user gave it. It is only handed on, to copies and checkpoints."""
        self.interval: Interval | None = None
        """Holds the integers that it was made with. Any call that may write it sets this to None, at once
        rather than when it is launched, as kernels trust an index that this shows to be in range."""
        self.read_only: ReadOnly | None = None
        self.is_number = False
        """Whether it is a 0-d result, such as a sum, for which NumPy would give a scalar."""
        self.is_reordered = False
        """Whether NumPy might have laid it out in another order than C's. See _ops/orders.py."""
        self.is_special = capture is not None
        """Whether any of the next four has been set, so that most ops need look at none of them."""
        self.capture = capture
        """The capture in which it was made, until that is first replayed."""
        self.parts: dict[int, Buffer] | None = None
        self.replicas: tuple[Replicas, ...] = ()
        self.mirrors: tuple[Mirror, ...] = ()

    @classmethod
    def joined(cls, parts: "dict[int, Buffer]") -> "Buffer":
        ids = {part.id for part in parts.values()}
        whole = cls(ids.pop() if len(ids) == 1 else 0, sum(1 << worker for worker in parts), 0, (), None)
        whole.nbytes = max(part.nbytes for part in parts.values())
        whole.read_only = next(filter(None, (part.read_only for part in parts.values())), None)
        whole.parts, whole.is_special = parts, True
        for part in parts.values():
            part.handles += 1
            part.interval = None
        return whole

    def divide(self) -> None:
        """Gives it parts, if it spans workers. Nothing may be pending that writes it."""
        if self.parts is not None or self.mask.bit_count() == 1:
            return
        parts, self.interval = {}, None
        for worker in workers_of(self.mask):
            part = parts[worker] = Buffer(self.id, 1 << worker, self.nbytes, self.queues, self.capture)
            part.handles, part.token, part.readers = 1, self.writer(worker), dict(self.readers)
            part.is_special, part.read_only, part.mirrors = self.is_special, self.read_only, self.mirrors
        self.parts, self.queues, self.capture, self.is_special = parts, (), None, True

    @property
    def is_element(self) -> bool:
        """Whether it holds the value of `x[i]`, or one computed from that."""
        return self.read_only is ReadOnly.ELEMENT

    @property
    def leaves(self) -> "Iterable[Buffer]":
        return (self,) if self.parts is None else self.parts.values()

    @property
    def is_tracked(self) -> bool:
        """Whether a capture, replicas or a mirror has to see each op on it, which so cannot be put off."""
        return any(leaf.is_special for leaf in self.leaves)

    def bounds(self, dtype: DType, capture: Scope | None) -> Interval:
        """On its integers, for an op in that capture. What a graph only reads may change between replays."""
        return (self.capture is capture and self.interval) or limits(dtype)

    def on(self, worker: int) -> "Buffer":
        return self if self.parts is None else self.parts[worker]

    def note_write(self, token: Token[Any], mask: int) -> None:
        if self.parts is not None:
            for worker, part in self.parts.items():
                if mask >> worker & 1:
                    part.token = token
        elif mask == self.mask:
            self.token, self.later = token, None
        else:
            self.later = (self.later or {}) | dict.fromkeys(workers_of(mask), token)

    def writer(self, worker: int) -> Token[Any] | None:
        """That worker's share of the latest write."""
        leaf = self.on(worker)
        token = (leaf.later and leaf.later.get(worker)) or leaf.token
        return token and token._on(worker)

    def losses(self, mask: int) -> dict[int, Failure]:
        """For each of these workers that has died with its part, the failure."""
        queues = (self.on(worker).queues[worker] for worker in workers_of(mask))
        return {queue.index: queue.lost for queue in queues if queue.lost is not None}


Value: TypeAlias = tuple[Buffer, Spec]
Source: TypeAlias = tuple[Buffer | None, Any]
"""A `Value`, or None and a scalar."""


class Node:
    """An elementwise op that has not been launched.

    A source that is pending is the whole of its buffer: a view of one is launched before it is used.
    """

    __slots__ = ("capture", "inputs", "loop", "output", "site", "size", "sources", "spec")

    def __init__(
        self, site: str, loop: Loop, sources: Sequence[Source], output: Buffer, spec: Spec, capture: Any
    ) -> None:
        self.site = site
        self.loop = loop
        self.sources = sources
        self.output = output
        self.spec = spec
        self.capture = capture
        self.size = 1
        self.inputs = 0
        """No fewer than the nodes of its kernel, and than its inputs that are not replicated."""

    def operands(self) -> "list[Node]":
        return [buffer.node for buffer, _ in self.sources if buffer is not None and buffer.node is not None]


@dataclass(slots=True)
class Doubt:
    """What has happened to the copies of a replicated tensor since they were last known to be equal."""

    written: dict[Buffer, str] = field(default_factory=dict)
    """With the site of the latest write."""
    lent: str = ""
    """The site of a user's function that was given one to read, and may have written it."""

    def __bool__(self) -> bool:
        return bool(self.written or self.lent)


@dataclass(slots=True, eq=False)
class Replicas:
    """Views of several workers' buffers that are to hold equal values. See replicas.py."""

    parts: dict[Buffer, Layout]
    doubt: Doubt = field(default_factory=Doubt)


@dataclass(slots=True, eq=False)
class Mirror:
    """A copy that stands in for a view of a split tensor, and holds a handle on that. See mirrors.py."""

    base: Value
    copy: Value
    forwards: Primitive
    backwards: Primitive | None
    """None if the copy is read-only."""

    @property
    def is_needed(self) -> bool:
        """Whether a write to either end could still be seen at the other."""
        base = self.base[0]
        is_held = base.handles > 1 or len(base.mirrors) > 1 or any(leaf.handles > 1 for leaf in base.leaves)
        return is_held and self.copy[0].handles > 0
