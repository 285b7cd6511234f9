"""A series of instructions as the workers know it: under a number, and each with its own share."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.token import GlobalToken, Owner, Token
from tensorrelay._ir.instruction import Free, Series
from tensorrelay._ir.placement import PerWorker, workers_of
from tensorrelay._ir.program import Arg
from tensorrelay_workers.protocol.template import FREE, Definition, Row

_new = object.__new__


@dataclass(slots=True)
class Names:
    """The numbers of a form and a site."""

    form: int
    site: int
    queues: dict[int, CommandQueue]
    listed: list[CommandQueue]
    only: CommandQueue | None
    """The queue, if there is one and the op is no collective."""


class Template:
    def __init__(
        self, series: Series, names: Sequence[Names], queues: Sequence[CommandQueue], number: int
    ) -> None:
        """`names` has those of each step."""
        self.number = number
        self.collectives = [at for at, step in enumerate(series.steps) if step.form.is_collective]
        self._series = series
        self._names = names
        self._steps = [
            (each.only, each.queues, site, form.weight, form.mask, form.is_collective)
            for each, (site, form, *_) in zip(names, series.steps, strict=True)
        ]
        used = (
            slot
            for each in series.entries
            for slot in ((each.slot,) if isinstance(each, Free) else each.slots)
        )
        parts = (slot for own in series.parts.values() for slot in own.values())
        self._slots = {slot: at for at, slot in enumerate(dict.fromkeys((*used, *parts)))}
        self.pick: Callable[[Sequence[int]], Sequence[int]] = (
            operator.itemgetter(*self._slots)
            if len(self._slots) > 1
            else lambda ids: [ids[at] for at in self._slots]
        )
        """Leaves out the ids that no instruction uses, such as those of fused intermediates."""
        masks = {each.mask if isinstance(each, Free) else each.form.mask for each in series.entries}
        self.shares: list[tuple[CommandQueue, int, int, int]] = []
        """For each queue: the count of its ops, the position of the last, and their weight."""
        for worker in sorted({worker for mask in masks for worker in workers_of(mask)}):
            own = {
                at: step.form.weight for at, step in enumerate(series.steps) if step.form.mask >> worker & 1
            }
            self.shares.append((queues[worker], len(own), max(own, default=0), sum(own.values())))

    def definitions(self) -> dict[CommandQueue, Definition]:
        return {queue: self._definition(queue.index) for queue, *_ in self.shares}

    def _definition(self, worker: int) -> Definition:
        rows, constants, at = [], list[Any](), -1
        parts = {whole: own[worker] for whole, own in self._series.parts.items() if worker in own}
        for entry in self._series.entries:
            if isinstance(entry, Free):
                if entry.mask >> worker & 1:
                    rows.append(Row(FREE, 0, (self._slots[entry.slot],), (), 0))
                continue
            at += 1
            if entry.form.mask >> worker & 1:
                args = []
                for arg in entry.args[worker] if type(entry.args) is PerWorker else entry.args:
                    args.append(arg.position if type(arg) is Arg else self._series.scalars + len(constants))
                    constants += [] if type(arg) is Arg else [arg]
                slots = tuple(self._slots[parts.get(slot, slot)] for slot in entry.slots)
                rows.append(Row(at, self._names[at].form, slots, args, self._names[at].site))
        return Definition(rows, constants)

    def tokens(self, owner: Owner, op_id: int, promised: Mapping[int, Token[Any]]) -> list[Token[Any]]:
        """With ids from `op_id` on. They stand whatever becomes of the call during which they are made."""
        tokens: list[Any] = []
        for only, queues, site, weight, mask, is_collective in self._steps:
            token: Any = promised.get(len(tokens)) or _new(Token if only else GlobalToken)
            token._owner, token._id, token._queue = owner, op_id, only
            token._site, token._weight, token._done = site, weight, False
            if only is None:
                token._queues, token._waiting, token._is_collective = queues, mask, is_collective
            token._stands = True
            tokens.append(token)
            op_id += 1
        return tokens
