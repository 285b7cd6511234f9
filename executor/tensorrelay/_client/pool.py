"""Keeps the command queues moving: sends batches, takes in reports, and replaces workers that die."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorrelay._client.credits import Credits
from tensorrelay._client.loop import Loop
from tensorrelay._client.questions import Questions
from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.results import Results
from tensorrelay._client.table import TokenTable
from tensorrelay._client.token import Token
from tensorrelay._client.transport import FIRST_LOSS, Peer, Transport, loss
from tensorrelay_workers.protocol.host import MAX_RETRIES, RETRY_SECONDS, Unreachable
from tensorrelay_workers.protocol.messages import Control, Encoded, Note, Report
from tensorrelay_workers.protocol.payload import Stored

logger = logging.getLogger("tensorrelay")

ATTEND_SECONDS = 1.0


class WorkerPool:
    def __init__(self, loop: Loop, transport: Transport, table: TokenTable, peers: list[Peer]) -> None:
        self.queues = tuple(CommandQueue(index, FIRST_LOSS + index) for index in range(len(peers)))
        """A new tuple whenever a worker is replaced, so that one comparison shows that none has been."""
        self.infos = [peer.info for peer in peers]
        self.credits = Credits()
        self.questions = Questions(loop)
        self.results = Results(loop, transport, table)
        self.on_loss: list[Callable[[CommandQueue], None]] = []
        """Each hears of the queue that takes the place of a lost one."""
        self.on_start: list[Callable[[], None]] = []
        """Each hears that a replacement is up."""
        self._loop = loop
        self._transport = transport
        self._table = table
        self._next_incarnation = FIRST_LOSS + len(peers)
        self._is_copying = False
        """Whether a receive may be waiting for its message."""
        self._is_attending = False
        self._changes = 0
        self._changed = [0] * len(peers)
        """For each worker, the count of changes of address when its own last changed."""
        for queue, peer in zip(self.queues, peers, strict=True):
            self._attach(queue, peer)

    def introduce(self, queue: CommandQueue) -> None:
        """Tells a worker of the addresses that have changed since it last heard.

        A death breaks its collectives first, so no message for one incarnation can reach the next.
        """
        if queue.introduced < self._changes:
            for other, changed in zip(self.queues, self._changed, strict=True):
                if changed > queue.introduced and other is not queue:
                    queue.controls.append((Control.PEER, 0, other.index, other.peer and other.peer.address))
            queue.introduced = self._changes

    def connect(self, source: CommandQueue, target: CommandQueue) -> None:
        """Before one worker sends another a message."""
        self._is_copying = True
        if source.introduced < self._changes or target.introduced < self._changes:
            self.introduce(source)
            self.introduce(target)

    def flush(self) -> None:
        for queue in self.queues:
            if queue.peer is not None:
                self.send_due(queue)
            elif queue.submitted > queue.settled:
                self._start(queue)

    def send_due(self, queue: CommandQueue) -> None:
        while batch := queue.unsent or queue.next_batch():
            self._send(queue, *batch)
            queue.unsent = None

    def _send(self, queue: CommandQueue, seq: int, message: Encoded) -> None:
        if queue.peer is not None and queue.lost is None:
            answered = self._loop.locked(partial(self._answered, queue, seq, message))
            self._transport.exchange(queue.peer, message, answered)

    def _answered(
        self, queue: CommandQueue, seq: int, sent: Encoded, reply: Any, error: BaseException | None
    ) -> None:
        if queue.lost is not None:
            return
        if error is None:
            queue.unreachable = 0
            for report in queue.receive(seq, reply):
                self._take(queue, report)
        elif isinstance(error, Unreachable) and queue.unreachable < MAX_RETRIES:
            # The worker knows a batch by its number, so sending it again applies no op twice.
            queue.unreachable += 1
            self._loop.host.later(RETRY_SECONDS, self._loop.locked(partial(self._send, queue, seq, sent)))
        else:
            self._lose(queue, str(error))

    def _take(self, queue: CommandQueue, report: Report) -> None:
        table = self._table
        if report.failed:
            for op_id, failure in report.failed:
                table.settle(table.find(op_id, queue), failure)
            # From here on, an op that comes after one of these is told of the failure by the driver.
            queue.note(Note.FORGET, [op_id for op_id, _ in report.failed])
        table.complete(queue, report.done)
        for op_id, payload in report.results:
            if op_id < 0:
                self.questions.hear(op_id, payload)
                continue
            token = table.find(op_id, queue)
            if isinstance(payload, Stored):
                queue.owes_ack = True  # The worker keeps the report, and so the object, until it hears.
                if token is not None and not token._done:
                    self.results.collect(token, payload)
                    continue
            table.settle(token, payload)
        for op_id in report.asking:
            self.credits.ask(table.find(op_id, queue))
        for op_id, reason in report.stalled:
            if collective := table.collectives.get(op_id):
                table.hear(collective, queue, reason)
            elif (token := table.unsettled.get(op_id)) and token._source and token._source._queue is queue:
                table.resolve(token, 0, reason)
        if (self._is_copying or table.collectives) and not self._is_attending:
            self._is_attending = True
            self._loop.host.later(ATTEND_SECONDS, self._loop.locked(self._attend))

    def _attend(self) -> None:
        """Keeps a call open to each worker that is done with a collective or a copy that is not over.

        Its messages may turn out to be undeliverable, and it needs a call to say so. Most collectives end
        long before that call is worth its cost.
        """
        self._is_attending = False
        for op_id, collective in self._table.collectives.items():
            for queue in collective._queues.values():
                if not collective._waiting & queue.bit:
                    queue.attended.add(op_id)
        receives = [token for token in self._table.unsettled.values() if token._source]
        self._is_copying = bool(receives)
        for receive in receives:
            self._attend_to(receive)

    def _attend_to(self, receive: Token[Any]) -> None:
        send = receive._source
        # One open call serves all of a worker's messages.
        if send and send._done and (queue := send._queue) and not queue.attended:
            queue.attended.add(receive._id)
            self._table.listen(receive, lambda _: queue.attended.discard(receive._id))

    def _note_new_address(self, index: int) -> None:
        self._changes += 1
        self._changed[index] = self._changes

    def _attach(self, queue: CommandQueue, peer: Peer) -> None:
        queue.peer, self.infos[queue.index] = peer, peer.info
        self._note_new_address(queue.index)
        for each in self.queues:
            if each.introduced:
                self.introduce(each)
        for listener in self.on_start:
            listener()
        self._transport.watch(peer, self._loop.locked(partial(self._lose, queue)))

    def _start(self, queue: CommandQueue) -> None:
        def started(peer: Peer, error: BaseException | None) -> None:
            if error is None:
                self._attach(queue, peer)
            else:
                self._lose(queue, f"no replacement could start: {error}")

        if not queue.starting:
            queue.starting = True
            self._transport.replace(queue.index, queue.incarnation, self._loop.locked(started))

    def _lose(self, queue: CommandQueue, cause: str) -> None:
        if queue.lost is not None:
            return
        queue.lost = loss(
            queue.incarnation, queue.peer.name if queue.peer else f"worker {queue.index}", cause
        )
        logger.warning("%s", queue.lost.message.partition("\n")[0])
        successor = CommandQueue(queue.index, self._next_incarnation)
        self.queues = tuple(successor if each is queue else each for each in self.queues)
        self._next_incarnation += 1
        self._note_new_address(queue.index)
        # After a replacement that failed, the next is tried only when there is work for it.
        if queue.peer is not None:
            self._transport.kill(queue.peer)
            self._start(successor)
        for listener in self.on_loss:
            listener(successor)
        queue.discard()
        self.questions.give_up(queue)
        self._table.fail_worker(queue, queue.lost)
