"""What a random program writes down for the oracle."""

from collections.abc import Callable
from dataclasses import dataclass, field

import tensorrelay as tr


@dataclass(eq=False)
class Gate:
    """An ObjectRef that the program resolves when it chooses to."""

    ref: object
    resolve: Callable
    fails: bool
    value: object = None
    is_open: bool = False

    def open(self):
        self.is_open = True
        self.resolve(ValueError("the gate failed") if self.fails else self.value)


@dataclass(eq=False)
class Entry:
    token: tr.Token
    effect: Callable
    """Takes the model's buffers, changes them, and gives the op's result."""
    after: list
    reads: set = field(default_factory=set)
    writes: set = field(default_factory=set)
    lent: set = field(default_factory=set)
    """The buffers that a function was given, which it is ordered as a writer of."""
    covers: set = field(default_factory=set)
    returns: bool = False
    raises: bool = False
    cancelled: bool = False
    queues: set = field(default_factory=set)
    intermediates: range = range(0)
    """Ids that an expression's inner operators have, if they were launched by themselves."""
    replays: list | None = None
    """For a replay, the entries of its graph. Its effect also takes a number of iterations."""
    is_rank: bool = False
    """For a large copy between workers, whose token is that of the receiving rank of an exchange."""
    parts: dict | None = None
    """For a collective: the token of the part that writes each buffer."""


def queue_of(tensor):
    """That of the incarnation which holds it."""
    return tensor._buffer.on(tensor.worker).queues[tensor.worker]


@dataclass
class View:
    buffer: int
    tensor: tr.DenseTensor
    of: Callable
    """Takes the same view of the model's buffers."""
    whole: bool
