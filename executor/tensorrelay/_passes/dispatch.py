"""The end of the stream: a plan's instructions, with their buffers, go to the workers or into a capture."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from tensorrelay._client.client import Client
from tensorrelay._client.token import Token
from tensorrelay._ir.instruction import Form, Plan, Series
from tensorrelay._ir.placement import PerWorker
from tensorrelay._ir.program import Arg
from tensorrelay._passes.buffers import Buffer
from tensorrelay._passes.capture import Capture
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Control

_id_of, _queues_of = operator.attrgetter("id"), operator.attrgetter("queues")


class Dispatcher:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._table = client.table
        self._pool = client.pool
        self._commands = client.commands

    def new_buffer(self, mask: int, nbytes: int, capture: Capture | None) -> Buffer:
        self._table.last_id += 1
        return Buffer(self._table.last_id, mask, nbytes, self._pool.queues, capture)

    def free(self, buffer: Buffer) -> None:
        self._commands.free(buffer.id, buffer.mask)

    def run(
        self,
        site: str,
        plan: Plan,
        buffers: Sequence[Buffer],
        scalars: Any,
        tokens: list[Token[Any]],
        capture: Capture | None,
        after: Sequence[Any] = (),
        externals: Any = (),
        weight: int = 0,
    ) -> None:
        """Adds a token for each instruction to `tokens`. The first gets the externals and the weight.

        If Ctrl-C comes after the first is submitted, the rest still are.
        """
        if plan.temporaries:
            buffers = [*buffers, *[self.new_buffer(mask, 0, capture) for mask in plan.temporaries]]
        try:
            self._run(site, plan, buffers, scalars, tokens, capture, after, externals, weight)
        except BaseException:
            if tokens:
                self._run(site, plan, buffers, scalars, tokens, capture, after, (), 0)
            raise

    def _run(
        self,
        site: str,
        plan: Plan,
        buffers: Sequence[Buffer],
        scalars: Any,
        tokens: list[Token[Any]],
        capture: Capture | None,
        after: Sequence[Any],
        externals: Any,
        weight: int,
    ) -> None:
        """Goes on from where `tokens` shows that it has come to."""
        queues, commands, at = self._pool.queues, self._commands, 0
        for form, slots, own, is_held, frees in plan.instructions:
            if at == len(tokens):
                ids: Any = []
                args, lost = scalars if own is None else own and resolved(own, scalars), None
                for slot in slots:
                    buffer = buffers[slot]
                    if buffer.queues is not queues:
                        ids, lost = self._by_worker(form, [buffers[slot] for slot in slots])
                        break
                    ids.append(buffer.id)
                if capture is not None:
                    capture.add(site, form, [buffers[slot] for slot in slots], args, tokens)
                elif self._client.loop.closed:
                    tokens.append(self._client.cancelled(site))
                else:
                    commands.submit(
                        site, form, ids, args, tokens, weight, after if is_held else (), externals, lost
                    )
            if capture is None:
                for position, mask in form.writes:
                    buffers[slots[position]].note_write(tokens[at], mask)
                for slot in frees:
                    commands.free(buffers[slot].id, buffers[slot].mask)
            externals, weight, at = (), 0, at + 1

    def run_series(
        self,
        series: Series,
        buffers: Sequence[Buffer],
        temporaries: int,
        scalars: Sequence[Any],
        promised: Mapping[int, Token[Any]],
        tokens: list[Token[Any]],
    ) -> None:
        """As `Commands.submit_series`. The slots of the temporaries follow those of the buffers."""
        first = self._table.last_id + 1
        self._table.last_id += temporaries
        ids = [*map(_id_of, buffers), *range(first, first + temporaries)]
        self._commands.submit_series(series, ids, scalars, promised, tokens)
        # A buffer that has parts has no queues of its own, and its parts are among the others.
        if [*map(_queues_of, buffers)].count(self._pool.queues) < len(buffers) - len(series.parts):
            everywhere = Buffer(first, -1, 0, self._pool.queues, None)
            for step, token in zip(series.steps, tokens, strict=True):
                used = [buffers[slot] if slot < len(buffers) else everywhere for slot in step.slots]
                for worker, failure in self._by_worker(step.form, used)[1].items():
                    self._table.control(token._on(worker), Control.ABORT, 0, failure)

    def _by_worker(self, form: Form, used: Sequence[Buffer]) -> tuple[Any, dict[int, Failure]]:
        """The ids and the losses, where a buffer has parts or is older than a worker."""
        queues, lost = self._pool.queues, dict[int, Failure]()
        for buffer, mask in zip(used, form.uses, strict=True):
            if any(leaf.queues is not queues for leaf in buffer.leaves):
                losses = buffer.losses(buffer.mask)
                lost = {worker: failure for worker, failure in losses.items() if mask >> worker & 1} | lost
                for leaf in () if losses else buffer.leaves:
                    leaf.queues = queues
        if all(buffer.id for buffer in used):
            return [buffer.id for buffer in used], lost
        by_worker = {
            worker: [buffer.on(worker).id if buffer.mask >> worker & 1 else 0 for buffer in used]
            for worker in form.workers
        }
        return PerWorker(by_worker), lost


def resolved(own: Any, given: Any) -> Any:
    """An instruction's scalars, with the op's own in place of each `Arg`."""
    if type(own) is PerWorker:
        return PerWorker({worker: resolved(each, given) for worker, each in own.items()})
    return tuple([given[each.position] if type(each) is Arg else each for each in own])
