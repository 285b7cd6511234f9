"""Keeps the command queues moving: sends batches, takes in reports, and replaces workers that die."""

import logging
from collections.abc import Callable
from functools import partial

from tensorrelay._client import queue as command_queue
from tensorrelay._client.credits import Credits
from tensorrelay._client.downlink import Downlink
from tensorrelay._client.loop import Loop
from tensorrelay._client.questions import Questions
from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.results import Results
from tensorrelay._client.table import TokenTable
from tensorrelay._client.transport import FIRST_LOSS, Peer, Transport, loss
from tensorrelay_workers.protocol import messages
from tensorrelay_workers.protocol.messages import Control, Note, Report
from tensorrelay_workers.protocol.payload import ArrayPayload, Stored

logger = logging.getLogger("tensorrelay")

SLOW_FUNCTION_REPORTS = 60
"""A worker reports every 10 s that an op still waits for memory. After this many, an earlier function of the
user's is no longer taken to be slow: it may be waiting for that very op."""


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
        if source.introduced < self._changes or target.introduced < self._changes:
            self.introduce(source)
            self.introduce(target)

    def flush(self) -> bool:
        """Says whether it sent anything."""
        has_sent = False
        for queue in self.queues:
            if (link := queue.link) is not None:
                has_sent |= _send_due(queue, link)
                link.acknowledge()
                link.tend()
            elif queue.submitted > queue.settled:
                self._start(queue)
        return has_sent

    def take_reports(self) -> None:
        for queue in self.queues:
            while queue.link is not None and (message := queue.link.session.peek()) is not None:
                queue.link.session.advance()
                report = messages.decode(Report, message)
                queue.admit(report.admitted)
                self._take(queue, report)

    # For a caller's thread, where Ctrl-C may come at any call. Each gives False if it leaves the loop work.

    def send(self) -> bool:
        is_all = True
        for queue in self.queues:
            if (link := queue.link) is not None:
                _send_due(queue, link)
                if link.fault or link.by_call:
                    is_all = False
            elif queue.submitted > queue.settled and not queue.starting:
                is_all = False
        return is_all

    def skim_reports(self) -> bool:
        """Takes in those that only end ops."""
        is_all = True
        for queue in self.queues:
            if (link := queue.link) is None:
                continue
            session, was_full = link.session, queue.submitted - queue.admitted >= command_queue.WINDOW
            while (message := session.peek()) is not None:
                admitted, done, results, *news = messages.decode(Report, message)
                if any(news) or not self._table.skim(queue, done, results):
                    return False
                queue.admit(admitted)
                session.advance()
            link.acknowledge()
            if was_full or link.fault:
                is_all = False
        return is_all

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
            if isinstance(payload, Stored) and token is not None and not token._done:
                self.results.collect(token, payload)
            else:
                table.settle(token, ArrayPayload(*payload) if isinstance(payload, tuple) else payload)
        for op_id in report.asking:
            self.credits.ask(table.find(op_id, queue))
        for op_id, reason in report.stalled:
            if collective := table.collectives.get(op_id):
                table.hear(collective, queue, reason)
        for op_id in report.starved:
            queue.starved = op_id, 1 + (queue.starved[1] if queue.starved[0] == op_id else 0)
            token, is_long = table.find(op_id, queue), queue.starved[1] >= SLOW_FUNCTION_REPORTS
            if token is not None and table.is_behind_user(token, counts_functions=is_long):
                table.control(token, Control.GIVE_UP, 0, None)

    def _note_new_address(self, index: int) -> None:
        self._changes += 1
        self._changed[index] = self._changes

    def _attach(self, queue: CommandQueue, peer: Peer) -> None:
        queue.peer, self.infos[queue.index] = peer, peer.info
        queue.link = Downlink(self._loop, self._transport, peer, partial(self._lose, queue))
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


def _send_due(queue: CommandQueue, link: Downlink) -> bool:
    has_sent = False
    while batch := queue.unsent or queue.next_batch():
        link.send(*batch)
        queue.unsent, has_sent = None, True
    return has_sent
