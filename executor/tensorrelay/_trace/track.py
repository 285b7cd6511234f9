"""One worker's timeline on the driver's clock, with a reason for each gap between its ops."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tensorrelay._client.records import WorkerInfo
from tensorrelay_workers.protocol.questions import Span, Timeline

COMPUTE, TRANSFER, COMPILE, PEERS, DRIVER = USES = ("compute", "transfer", "compile", "peers", "driver")
"""What a worker's time goes on. The last three are waits."""

BRIEF = 20e-6
"""A shorter gap is the worker's own bookkeeping, and counts with the op that follows it."""

_MOVING = frozenset(("collective", "replay", "import", "export", "signal", "file"))


class Gap(NamedTuple):
    use: str
    began: float
    ended: float


class Track:
    """Its times stay on the worker's clock. Adding `shift` gives seconds since the trace began."""

    def __init__(
        self,
        worker: WorkerInfo,
        timeline: Timeline,
        submitted: Mapping[int, tuple[str, float]],
        addressed: Collection[int],
        began: float,
        asked: float,
        answered: float,
    ) -> None:
        """`addressed` has the ops for which a peer sent something.

        The last three are on the driver's clock: the start, the question, and its answer.
        """
        self.worker, self.timeline, self._submitted, self._addressed = worker, timeline, submitted, addressed
        # The wall clocks line the two up, unless that puts the answering outside the time of asking.
        offset = timeline.epoch - (time.time() - time.monotonic())
        self._offset = min(max(offset, asked - timeline.now), answered - timeline.now)
        self.shift = self._offset - began
        self.gaps: list[Gap] = []
        self.uses = dict.fromkeys(USES, 0.0)
        self.by_line = defaultdict(float, timeline.replayed)
        self._loads = sorted((each.began, each.ended) for each in timeline.details if each.what == "load")
        self._busy = deque((began, ended) for _, began, ended in timeline.on_device)
        self._started: set[int] = set()
        self._account(max(timeline.began, -self.shift), min(timeline.ended, asked - self._offset))

    def site(self, op_id: int) -> str:
        return self._submitted.get(op_id, ("an op at an unknown line",))[0]

    def _account(self, at: float, end: float) -> None:
        for span in self.timeline.spans:
            use = use_of(span)
            if span.began - at < BRIEF:
                self.uses[use] += max(span.began - at, 0)
            else:
                self._explain(at, span)
            own = span.ended - span.began - span.computing - span.waiting
            self.uses[use] += own
            self.uses[COMPUTE] += span.computing
            self.uses[PEERS] += span.waiting
            self.by_line[self.site(span.op)] += own
            self._started.add(span.op)
            at = span.ended
        self._add(DRIVER, at, end)

    def _explain(self, at: float, span: Span) -> None:
        """Until the op was submitted, it is the driver that the worker waited for."""
        submitted = self._submitted.get(span.op, ("", self._offset + at))[1] - self._offset
        at = self._add(DRIVER, at, min(submitted, span.began))
        while self._loads and self._loads[0][0] < span.began:
            began, ended = self._loads[0]
            at = self._add(COMPILE, self._add(DRIVER, at, began), min(ended, span.began))
            if ended > span.began:
                break
            del self._loads[0]
        self._add(self._lacked(span), at, span.began)

    def _lacked(self, span: Span) -> str:
        if span.op in self._started:
            # A rank needs no peer to start, and one that has no peer steps aside only for its own kernels.
            return PEERS if self.timeline.sent or self.timeline.taken else COMPUTE
        return PEERS if span.op in self._addressed else DRIVER

    def _add(self, use: str, began: float, ended: float) -> float:
        """While its GPU is busy, a worker loses nothing by waiting."""
        while self._busy and self._busy[0][0] < ended:
            busy_from, busy_until = self._busy[0]
            began = self._count(COMPUTE, self._count(use, began, busy_from), min(busy_until, ended))
            if busy_until > ended:
                break
            self._busy.popleft()
        return self._count(use, began, ended)

    def _count(self, use: str, began: float, ended: float) -> float:
        if ended <= began:
            return began
        self.uses[use] += ended - began
        if self.gaps and self.gaps[-1].use == use and self.gaps[-1].ended == began:
            began = self.gaps.pop().began
        self.gaps.append(Gap(use, began, ended))
        return ended


def use_of(span: Span) -> str:
    return TRANSFER if span.kind in _MOVING else COMPUTE
