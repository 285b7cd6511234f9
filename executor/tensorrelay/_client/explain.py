"""Follows what an unfinished op waits for, from op to op and worker to worker, down to the root."""

import time
from collections.abc import Sequence
from typing import Any, TypeAlias

from tensorrelay._client.externals import label
from tensorrelay._client.loop import Loop
from tensorrelay._client.pool import WorkerPool
from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.table import TokenTable
from tensorrelay._client.token import GlobalToken, Token
from tensorrelay_workers.protocol.questions import MAX_HELD, Lack, Question, Waits

SHOWN = 6
"""Ops at each end of a long chain."""
ASKS = 3

_QUEUED = "is queued"
_ENDED = "an op that has just ended"

_Reason: TypeAlias = "tuple[str, Token[Any] | None]"
"""What an op does, and the op that this points to."""

_ROOTS = {
    Lack.KERNEL: "waits for its kernel to be compiled or loaded",
    Lack.MEMORY: "waits for memory that earlier ops hold or need",
    Lack.CREDIT: "waits for earlier transfers, or for its other end, before it moves its data",
    Lack.PEERS: "is under way",
    Lack.NOTHING: "is about to run",
}


class Explainer:
    def __init__(self, table: TokenTable, behind_all: Sequence[Token[Any]]) -> None:
        """`behind_all` are the tokens that wait for earlier ops in general."""
        self._table = table
        self._behind_all = behind_all
        self._answers: dict[CommandQueue, Waits] = {}

    def explain(self, token: Token[Any], loop: Loop, pool: WorkerPool, patience: float) -> str:
        deadline = time.monotonic() + patience
        for _ in range(ASKS):
            if not token._done and (left := deadline - time.monotonic()) > 0:
                self._answers |= pool.questions.ask(pool.queues, Question.WAITS, left)
            with loop.lock:
                text = self._describe(token)
            # A question overtakes the ops that travel with it, and its answer may be overtaken too.
            if not text.endswith((_QUEUED, _ENDED)):
                break
        return text

    def _describe(self, token: Token[Any]) -> str:
        if token._done:
            failure = token._failure
            outcome = "is done" if failure is None else f"has failed with {failure.error.__name__}"
            return f"{token._site} {outcome}"
        lines: list[str] = []
        seen: set[Token[Any]] = set()
        current: Token[Any] | None = token
        while current is not None and current not in seen:
            if isinstance(current, GlobalToken):
                current = self._late_rank(current) or current._unfinished()[0]
            seen.add(current)
            queue = current._queue
            doing, following = self._on_driver(current) if queue is None else self._on_worker(current, queue)
            lines.append(f"{current._site}{'' if queue is None else f', on worker {queue.index},'} {doing}")
            current = following
        if len(lines) > 2 * SHOWN + 1:
            lines[SHOWN:-SHOWN] = [f"{len(lines) - 2 * SHOWN:,} more ops, each of which waits for the next"]
        return "\n  -> ".join(lines)

    def _on_driver(self, token: Token[Any]) -> _Reason:
        unsettled = self._table.unsettled
        for source in (*token._sources, *map(label, token._parts)):
            if isinstance(source, str):
                return f"waits for {source}", None
            if source in unsettled:
                return "waits for", unsettled[source]
        if token in self._behind_all:
            oldest = next((each for each in unsettled.values() if each is not token), None)
            if oldest is not None:
                return "waits for earlier ops, of which the oldest is", oldest
        return "is being finished by the driver", None

    def _late_rank(self, whole: GlobalToken) -> Token[Any] | None:
        """One that does not merely wait for the others."""
        for rank in whole._unfinished():
            waits = rank._queue and self._answers.get(rank._queue)
            if not waits or waits.held.get(rank._id, (None,))[0] not in (Lack.PEERS, Lack.CREDIT):
                return rank
        return None

    def _on_worker(self, token: Token[Any], queue: CommandQueue) -> _Reason:
        def because(words: str, op_id: int) -> _Reason:
            other = self._table.find(op_id, queue)
            return (f"{words} {_ENDED}", None) if other is None or other._done else (words, other)

        waits = self._answers.get(queue)
        if queue.peer is None:
            return "waits for its worker to be replaced", None
        if waits is None:
            oldest = next(each for each in self._table.unsettled.values() if queue in each._waits_on())
            if oldest._id == token._id:
                return "is the oldest op of a worker that has not said what it is doing", None
            return because("is unfinished. Its worker has not said why, and its oldest op is", oldest._id)
        if token._id == waits.running:
            return "is running", None
        if token._id > waits.admitted:
            return because("is queued behind", waits.running) if waits.running else (_QUEUED, None)
        if token._id not in waits.held:
            if waits.held and token._id > max(waits.held) and len(waits.held) >= MAX_HELD:
                return because("is one of very many held ops, of which the oldest is", min(waits.held))
            return "has been run, and waits only for the device or for its report", None

        lack, number = waits.held[token._id]
        if lack is Lack.BUFFER:
            return because("waits for a tensor that is in use by", number)
        if lack is Lack.AFTER:
            return because("comes after", number)
        if lack is Lack.EXTERNAL:
            return self._at_external(token, number)
        if lack in (Lack.PEERS, Lack.CREDIT) and token._whole and (late := self._late_rank(token._whole)):
            return "waits for another rank,", late
        if waits.running and lack in (Lack.NOTHING, Lack.PEERS):
            return because("is queued behind", waits.running)
        return _ROOTS[lack], None

    def _at_external(self, token: Token[Any], number: int) -> _Reason:
        source = token._sources[number] if number < len(token._sources) else None
        if isinstance(source, str):
            return f"waits for {source}", None
        if source in self._table.unsettled:
            return "waits for", self._table.unsettled[source]
        return "waits for data that is on its way", None
