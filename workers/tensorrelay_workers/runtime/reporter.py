"""Takes in the driver's batches, and decides when to report."""

from tensorrelay_workers.engine.engine import Engine
from tensorrelay_workers.engine.outcomes import Outcomes
from tensorrelay_workers.engine.session import Reply
from tensorrelay_workers.protocol import messages
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.messages import Batch, Encoded, Report

COALESCE_SECONDS = 0.05
"""For how long a busy worker gathers completions that nobody waits for, as each report wakes the driver."""

PLENTY = 1024


class Reporter:
    def __init__(self, host: Host, engine: Engine, news: Outcomes) -> None:
        """`news` has the outcomes that the device has caught up with."""
        self._host = host
        self._engine = engine
        self._news = news
        self._reported = 0
        self._wants_progress = False
        self._is_gathering = False

    def receive(self, message: Encoded, reply: Reply) -> Batch:
        """Batches come in order, and once each."""
        batch = messages.decode(Batch, message)
        self._reply, self._wants_progress = reply, batch.wants_progress
        return batch

    def report(self, *, overdue: bool = False) -> None:
        engine, news = self._engine, self._news
        if not (news or self._wants_progress):
            return
        is_due = overdue or not (engine.running is not None or engine.runnable or engine.expecting)
        if news.pressing or (news and is_due) or (self._wants_progress and self._has_progressed(is_due)):
            self._reported = engine.admitted
            report = Report(
                engine.admitted, news.done, news.results, news.failed, news.asking, news.stalled, news.starved
            )
            message = messages.encode(report)
            news.clear()
            self._reply(message)
        elif news and not self._is_gathering:
            self._is_gathering = True
            self._host.later(COALESCE_SECONDS, self._overdue)

    def _has_progressed(self, at_all: bool) -> bool:
        """While plenty is queued, a few more instructions are not worth a report."""
        fresh = self._engine.admitted - self._reported
        return fresh >= PLENTY or (fresh > 0 and (at_all or self._engine.queued < PLENTY))

    def _overdue(self) -> None:
        self._is_gathering = self._engine.fed = False
        self.report(overdue=True)
