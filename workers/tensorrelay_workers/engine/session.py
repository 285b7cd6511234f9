"""Makes an ordered, exactly-once stream of calls that may be late, repeated or left unanswered."""

from collections.abc import Callable

from tensorrelay_workers.protocol.messages import Batch, Encoded

Reply = Callable[[Encoded | None], None]


class Session:
    """Each batch gets one report, in order. The newest call stays open until there is something to say."""

    def __init__(self) -> None:
        self._delivered = 0
        self._answered = 0
        self._acked = 0
        # Ray reorders calls to a threaded actor, so batches carry their own sequence number.
        self._ahead: dict[int, Batch] = {}
        self._callers: dict[int, list[Reply]] = {}
        # A call that is reported as failed may have run, so its report is kept for the retry.
        self._kept: dict[int, Encoded] = {}

    @property
    def open_calls(self) -> int:
        return self._delivered - self._answered

    def receive(self, batch: Batch, reply: Reply) -> list[Batch]:
        """Gives the batches that are now due, in order."""
        while self._acked < batch.acked:
            del self._kept[self._acked]
            self._acked += 1
        if batch.seq < self._answered:
            reply(self._kept.get(batch.seq))
            return []
        self._callers.setdefault(batch.seq, []).append(reply)
        if batch.seq >= self._delivered:
            self._ahead[batch.seq] = batch
        due = []
        while self._delivered in self._ahead:
            due.append(self._ahead.pop(self._delivered))
            self._delivered += 1
        return due

    def answer(self, report: Encoded) -> None:
        """Answers the oldest open call."""
        self._kept[self._answered] = report
        callers = self._callers.pop(self._answered)
        self._answered += 1
        for reply in callers:
            reply(report)
