"""Tokens for the state of the whole executor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorrelay._client.records import Stats
from tensorrelay._client.token import Token
from tensorrelay._ir.primitive import Kernel
from tensorrelay._ir.program import Ref
from tensorrelay._ops import joins
from tensorrelay._ops.bind import bind
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.region import Region


class Bare(Composite):
    """An op with no operands."""

    kind: str
    workers: tuple[int, ...]
    drains: bool = False
    """Whether it waits for every op before it."""

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, workers=self.workers)

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return Kernel(self.kind, (), {"drains": self.drains})


def synchronize(stream: Stream, site: str) -> Token[None]:
    stream.refuse_in_capture(site)
    with stream.lock:
        return stream.client.barrier(site)


def ready(stream: Stream, site: str) -> Token[None]:
    client = stream.client
    with stream.lock, client.withdrawing():
        token: Token[None] = client.token(site)
        if all(map(client.has_capacity, client.pool.queues)):
            stream.table.settle(token, None)
        else:
            client.wanting_capacity.append(token)
    return token


def stats(stream: Stream, site: str) -> Token[Stats]:
    stream.refuse_in_capture(site)
    with stream.lock, stream.client.withdrawing():
        stream.fusion.flush()
        # It counts every earlier op, unless that could mean waiting for an ObjectRef of the user's.
        counting = Bare("stats", stream.workers, not any(stream.table.outside.values()))
        ranks = [*map(bind(site, counting, stream=stream, may_wait=False).token._on, stream.workers)]
        return joins.wait(stream, site, ranks, partial(_total, ranks))


def _total(ranks: list[Token[Any]]) -> Plain:
    counts = [rank.result() for rank in ranks]
    totals = {name: sum(count[name] for count in counts) for name in counts[0]}
    return Plain(Stats(**totals, workers=tuple(Stats(**count) for count in counts)))
