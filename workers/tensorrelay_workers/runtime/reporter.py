"""The worker's end of its stream with the driver: takes in batches, and decides when to report."""

from tensorrelay_workers.engine.engine import Engine
from tensorrelay_workers.engine.outcomes import Outcomes
from tensorrelay_workers.engine.session import Reply, Session
from tensorrelay_workers.protocol import messages
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.messages import Batch, Encoded, Report

LINGER = 0.05
"""Seconds for which a busy worker keeps completions that nobody waits for: a report costs a Ray call."""

PLENTY = 1024


class Reporter:
    def __init__(self, host: Host, engine: Engine, news: Outcomes) -> None:
        """`news` has the outcomes that the device has caught up with."""
        self.session = Session()
        self._host = host
        self._engine = engine
        self._news = news
        self._reported = 0
        self._wants_progress = False
        self._lingering = False

    def receive(self, message: Encoded, reply: Reply) -> list[Batch]:
        """Gives the batches that are now due, in order."""
        due = self.session.receive(messages.decode(Batch, message), reply)
        if due:
            self._wants_progress = due[-1].wants_progress
        return due

    def report(self, *, overdue: bool = False) -> None:
        engine = self._engine
        while calls := self.session.open_calls:
            news = self._news
            busy = engine.running is not None or engine.runnable or engine.expecting
            if not (
                calls > 1
                or news.pressing
                or (news and (overdue or not busy))
                or (self._wants_progress and self._has_progressed(overdue or not busy))
            ):
                break
            self._reported = engine.admitted
            report = Report(engine.admitted, news.done, news.results, news.failed, news.asking, news.stalled)
            message = messages.encode(report)
            news.clear()
            self.session.answer(message)
        if not self._lingering and self._news and self.session.open_calls:
            self._lingering = True
            self._host.later(LINGER, self._overdue)

    def _has_progressed(self, at_all: bool) -> bool:
        """While plenty is queued, a few more instructions are not worth a call."""
        fresh = self._engine.admitted - self._reported
        return fresh >= PLENTY or (fresh > 0 and (at_all or self._engine.queued < PLENTY))

    def _overdue(self) -> None:
        self._lingering = self._engine.fed = False
        self.report(overdue=True)
