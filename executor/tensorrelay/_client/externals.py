"""Whatever an op waits for outside its worker is one of its numbered *external dependencies*.

A peer's message may resolve one first, but the driver does if the other token fails. So a worker never waits
on a peer that is dead.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.table import TokenTable
from tensorrelay._client.token import Token
from tensorrelay_workers.protocol.payload import Holds, Payload, Stored

External: TypeAlias = "Token[Any] | Payload | None"
"""A token whose result the op needs, a payload, or None for one that the caller resolves."""


def landings(after: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Token[Any]]]:
    """A copy is over once it has landed, which its worker can tell others without the driver.

    Gives the dependencies with that rank in place of each unfinished copy, and those copies.
    """
    copies = {
        item: item._on(item._landing)
        for item in after
        if isinstance(item, Token) and item._landing is not None and not item._done
    }
    return [copies.get(item, item) for item in after] if copies else after, (*copies,)


def share_of(after: Sequence[Any], queue: CommandQueue, queues: Mapping[int, CommandQueue]) -> list[Any]:
    """What one rank of a collective waits for: its own worker's ops, and for the first rank the rest."""

    def waiter(item: Any) -> CommandQueue:
        own = item._queue if isinstance(item, Token) else None
        return queues.get(own.index if own else -1) or next(iter(queues.values()))

    return [item for item in after if waiter(item) is queue]


def sort_out(after: Sequence[Any], queue: CommandQueue) -> tuple[list[int], list[External]]:
    """Splits dependencies into ops that the worker can follow by itself, and external ones."""
    follows: list[int] = []
    signals: list[External] = []
    for item in after:
        if not isinstance(item, Token):
            signals.append(Stored(item, Holds.SIGNAL))
        elif not item._done and item._queue is queue:
            follows.append(item._id)
        elif not item._done or item._failure:
            signals.append(item)
    return follows, signals


def connect(
    table: TokenTable,
    token: Token[Any],
    externals: Sequence[External],
    signals: Sequence[External],
    signal: Callable[[Token[Any], int], bool],
) -> None:
    """`signal` has the worker of an op resolve one directly, and says whether it could."""

    def relay(number: int, source: Token[Any]) -> None:
        result = (source._payload or source._fetched) if number < len(externals) else None
        table.resolve(token, number, source._failure or result)

    token._sources = [*map(label, (*externals, *signals))]
    for number, source in enumerate((*externals, *signals)):
        if isinstance(source, Token):
            table.listen(source, partial(relay, number))
            if number < len(externals) or not signal(source, number):
                table.hurry(source, even_last=True)
        elif source is not None:
            table.resolve(token, number, source)
            if isinstance(source, Stored) and source.holds is not Holds.SERIALIZED:
                table.waits_outside(token, on_ref=True)


def label(source: Any) -> int | str | None:
    """What `Token._sources` keeps of a dependency: nothing that would keep data alive."""
    if isinstance(source, Token):
        return source._id
    return str(source.ref) if isinstance(source, Stored) and source.holds is not Holds.SERIALIZED else None
