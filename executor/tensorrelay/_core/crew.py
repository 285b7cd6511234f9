"""Keeps the workers' lanes moving: sends batches, takes in reports, and replaces the dead."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorrelay._core.lane import Lane
from tensorrelay._core.token import Token
from tensorrelay._core.transport import FIRST_LOSS, Peer, loss
from tensorrelay_workers.protocol.host import MAX_RETRIES, RETRY_SECONDS, Unreachable
from tensorrelay_workers.protocol.messages import Control, Message, Note, Report
from tensorrelay_workers.protocol.payload import Stored
from tensorrelay_workers.protocol.questions import Question

if TYPE_CHECKING:
    from tensorrelay._core.driver import Driver

logger = logging.getLogger("tensorrelay")

ATTEND_SECONDS = 1.0


class Crew:
    def __init__(self, driver: "Driver", peers: list[Peer]) -> None:
        self._driver = driver
        self._transport = driver.transport
        self.lanes = [Lane(index, FIRST_LOSS + index) for index in range(len(peers))]
        self.infos = [peer.info for peer in peers]
        self._next_origin = FIRST_LOSS + len(peers)
        self.copying = False
        """Whether a receive may be waiting for mail."""
        self._attending = False
        self._changes = 0
        self._changed = [0] * len(peers)
        """For each worker, the count of changes of address when its own last changed."""
        for lane, peer in zip(self.lanes, peers, strict=True):
            self._attach(lane, peer)

    def introduce(self, lane: Lane) -> None:
        """Tells a worker of the addresses that have changed since it last heard.

        A death breaks its collectives first, so no mail for one incarnation can reach the next.
        """
        if lane.introduced < self._changes:
            for other, changed in zip(self.lanes, self._changed, strict=True):
                if changed > lane.introduced and other is not lane:
                    lane.controls.append((Control.PEER, 0, other.index, other.peer and other.peer.address))
            lane.introduced = self._changes

    def connect(self, source: Lane, target: Lane) -> None:
        """Before one worker mails another."""
        self.copying = True
        if source.introduced < self._changes or target.introduced < self._changes:
            self.introduce(source)
            self.introduce(target)

    def share_a_node(self, workers: Sequence[int]) -> bool:
        return len({self.infos[worker].node for worker in workers}) == 1

    def round_alike(self, workers: Sequence[int]) -> bool:
        """Nothing is known yet of a replacement that is still starting."""
        peers = [self.lanes[worker].peer for worker in workers]
        return len({peer and peer.numerics for peer in peers}) == 1

    def attend(self) -> None:
        """A worker whose part or send is done may find its mail undeliverable, and needs a call to say so.

        Most collectives are over long before that call is worth its cost.
        """

        def look() -> None:
            self._attending = False
            for collective, group in self._driver.groups.items():
                for lane, part in group.parts.items():
                    if part._done:
                        lane.attended.add(collective)
            receives = [token for token in self._driver.unsettled.values() if token._source]
            self.copying = bool(receives)
            for receive in receives:
                self._attend_to(receive)

        if not self._attending:
            self._attending = True
            self._transport.host.later(ATTEND_SECONDS, self._driver.locked(look))

    def _attend_to(self, receive: Token[Any]) -> None:
        send = receive._source
        # One call serves all of a worker's mail, and each report brings another look.
        if send and send._done and (lane := send._lane) and not lane.attended:
            lane.attended.add(receive._id)
            self._driver.listen(receive, lambda _: lane.attended.discard(receive._id))

    def _move(self, index: int) -> None:
        self._changes += 1
        self._changed[index] = self._changes

    def flush(self) -> None:
        for lane in self.lanes:
            if lane.peer is not None:
                self.send_due(lane)
            elif lane.submitted > lane.settled:
                self._start(lane)

    def send_due(self, lane: Lane) -> None:
        while batch := lane.unsent or lane.next_batch():
            self._send(lane, *batch)
            lane.unsent = None

    def _send(self, lane: Lane, seq: int, message: Message) -> None:
        if lane.peer is not None and lane.lost is None:
            self._transport.exchange(
                lane.peer, message, self._driver.locked(partial(self._answered, lane, seq, message))
            )

    def _answered(self, lane: Lane, seq: int, sent: Message, reply: Any, error: BaseException | None) -> None:
        if lane.lost is not None:
            return
        if error is None:
            lane.unreachable = 0
            for report in lane.receive(seq, reply):
                self._take(lane, report)
        elif isinstance(error, Unreachable) and lane.unreachable < MAX_RETRIES:
            # The worker knows a batch by its number, so sending it again applies no op twice.
            lane.unreachable += 1
            self._transport.host.later(
                RETRY_SECONDS, self._driver.locked(partial(self._send, lane, seq, sent))
            )
        else:
            self._lose(lane, str(error))

    def _take(self, lane: Lane, report: Report) -> None:
        driver = self._driver
        find = driver.unsettled.get
        if report.failed:
            for op_id, failure in report.failed:
                driver.settle(find(op_id), failure)
            # From here on, an op that comes after one of these is told of the failure by the driver.
            lane.note(Note.FORGET, [op_id for op_id, _ in report.failed])
        driver.complete(lane, report.done)
        for op_id, payload in report.results:
            if op_id < 0:
                driver.questions.hear(op_id, payload)
                continue
            token = find(op_id)
            if isinstance(payload, Stored):
                lane.owes_ack = True  # The worker keeps the report, and so the object, until it hears.
                if token is not None:
                    driver.results.collect(token, payload)
                    continue
            driver.settle(token, payload)
        for op_id in report.asking:
            driver.credits.ask(op_id)
        for collective, reason in report.stalled:
            if group := driver.groups.get(collective):
                group.hear(lane, reason)
            elif (token := find(collective)) and token._source and token._source._lane is lane:
                driver.open(token, 0, reason)
        if self.copying:
            self.attend()

    def _attach(self, lane: Lane, peer: Peer) -> None:
        lane.peer, self.infos[lane.index] = peer, peer.info
        self._move(lane.index)
        for each in self.lanes:
            if each.introduced:
                self.introduce(each)
        self._transport.watch(peer, self._driver.locked(partial(self._lose, lane)))

    def _start(self, lane: Lane) -> None:
        def started(peer: Peer, error: BaseException | None) -> None:
            if error is None:
                self._attach(lane, peer)
            else:
                self._lose(lane, f"no replacement could start: {error}")

        if not lane.starting:
            lane.starting = True
            self._transport.replace(lane.index, lane.origin, self._driver.locked(started))

    def _lose(self, lane: Lane, cause: str) -> None:
        if lane.lost is not None:
            return
        lane.lost = loss(lane.origin, lane.peer.name if lane.peer else f"worker {lane.index}", cause)
        logger.warning("%s", lane.lost.message.partition("\n")[0])
        successor = self.lanes[lane.index] = Lane(lane.index, self._next_origin)
        self._next_origin += 1
        self._move(lane.index)
        # After a replacement that failed, the next is tried only when there is work for it.
        if lane.peer is not None:
            self._transport.kill(lane.peer)
            self._start(successor)
        if self._driver.traced is not None:
            successor.controls.append((Control.ASK, 0, Question.START_TRACE, None))
        lane.discard()
        self._driver.questions.give_up(lane)
        self._driver.mourn(lane, lane.lost)
