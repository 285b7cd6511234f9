"""The end of the stream: a plan's instructions, with their buffers, go to the workers or into a capture."""

from collections.abc import Hashable, Sequence
from typing import Any

from tensorrelay._client.client import Client
from tensorrelay._client.token import Token
from tensorrelay._ir.instruction import Form, Instruction, Plan
from tensorrelay._ir.placement import PerWorker
from tensorrelay._passes.buffers import Buffer
from tensorrelay._passes.capture import Capture
from tensorrelay._passes.reshard.builder import resolved
from tensorrelay_workers.protocol.failure import Failure


class Dispatcher:
    def __init__(self, client: Client) -> None:
        self._table = client.table
        self._pool = client.pool
        self._commands = client.commands

    def new_buffer(self, mask: int, nbytes: int, capture: Capture | None) -> Buffer:
        self._table.last_id += 1
        buffer = Buffer(self._table.last_id, mask, nbytes, self._pool.queues)
        if capture is not None:
            buffer.capture = capture
        return buffer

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
        key: Hashable = None,
    ) -> None:
        """Adds a token for each instruction to `tokens`. The first gets the externals and the weight.

        If Ctrl-C comes after the first is submitted, the rest still are.
        """
        if plan.temporaries:
            buffers = [*buffers, *(self.new_buffer(mask, 0, capture) for mask in plan.temporaries)]
        call = (site, plan.instructions, buffers, scalars, tokens, capture, after, externals, weight, key)
        try:
            self._run(*call)
        except BaseException:
            if tokens:
                self._run(*call)
            raise

    def _run(
        self,
        site: str,
        instructions: Sequence[Instruction],
        buffers: Sequence[Buffer],
        scalars: Any,
        tokens: list[Token[Any]],
        capture: Capture | None,
        after: Sequence[Any],
        externals: Any,
        weight: int,
        key: Hashable,
    ) -> None:
        """Goes on from where `tokens` shows that it has come to."""
        queues = self._pool.queues
        for at, (form, slots, own, is_held, frees) in enumerate(instructions):
            used = [buffers[slot] for slot in slots]
            args = scalars if own is None else _resolved(own, scalars)
            if capture is not None:
                if at == len(tokens):
                    capture.add(site, form, used, args, tokens)
                continue
            if at == len(tokens):
                ids: Any = []
                lost = None
                for buffer in used:
                    ids.append(buffer.id)
                    if buffer.queues is not queues:
                        ids, lost = self._by_worker(form, used)
                        break
                self._commands.submit(
                    site, form, ids, args, tokens, weight, after if is_held else (), externals, lost, key
                )
            externals, weight = (), 0
            for position, mask in form.writes:
                used[position].note_write(tokens[at], mask)
            for slot in frees:
                self._commands.free(buffers[slot].id, buffers[slot].mask)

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


def _resolved(own: Any, given: Any) -> Any:
    if type(own) is PerWorker:
        return PerWorker({worker: resolved(each, given) for worker, each in own.items()})
    return own and resolved(own, given)
