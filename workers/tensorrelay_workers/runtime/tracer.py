"""Writes down what a worker does while a trace is on. Nothing calls it otherwise."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.protocol.questions import MAX_SLICES, Detail, MessageKey, Span, Timeline

DETAILS_A_RANK = 300
"""A replay's later iterations go into its totals alone, which bounds the cost of tracing it."""

_Result = TypeVar("_Result")


class Tracer:
    """One op runs at a time, so only `beside` is called from several threads at once."""

    def __init__(self, now: Callable[[], float], backend: Backend) -> None:
        self.sent_bytes: Counter[int] = Counter()
        self._now = now
        self._backend = backend
        self._spans: list[Any] = []
        self._details: list[Detail] = []
        self._stamps: list[tuple[int, Any, Any]] = []
        self._replayed: defaultdict[str, float] = defaultdict(float)
        self._sent: dict[MessageKey, float] = {}
        self._taken: dict[MessageKey, float] = {}
        self._drawn: Counter[int] = Counter()
        self._op = 0
        self._open: tuple[int, str, float] | None = None
        self._computing = self._waiting = 0.0
        self._began = now()
        self._ended: float | None = None

    def span(self, op_id: int, kind: str, work: Callable[..., _Result], *args: Any) -> _Result:
        if self._ended is not None:
            return work(*args)
        stamp = self._backend.stamp() if self._backend.asynchronous and kind != "wait" else None
        self.open(op_id, kind)
        try:
            result = work(*args)
        finally:
            self.close()
        if stamp is not None:
            self._stamps.append((op_id, stamp, self._backend.stamp()))
        return result

    def open(self, op_id: int, kind: str) -> None:
        self._op, self._computing, self._waiting = op_id, 0.0, 0.0
        self._open = op_id, kind, self._now()

    def close(self) -> None:
        if self._open is not None:
            # A plain tuple, as this is most of what tracing costs a small op.
            self._spans.append((*self._open, ended := self._now(), self._computing, self._waiting))
            self._open = None
            if len(self._spans) + len(self._details) >= MAX_SLICES:
                self._ended = ended

    def computed(self, name: str, began: float, ended: float) -> None:
        """A run of captured kernels, within the present span."""
        if self._open is not None:
            began = max(began, self._open[2])
            self._computing += ended - began
            self._replayed[name] += ended - began
            if self._may_draw():
                self._details.append(Detail("kernels", name, began, ended))

    def passed(self, computing: float, waiting: float) -> None:
        """Iterations within the present span that went through native code, and are not drawn."""
        self._computing += computing
        self._waiting += waiting

    def counted(self, name: str, seconds: float) -> None:
        """What a run of kernels took in such iterations."""
        if self._ended is None:
            self._replayed[name] += seconds

    def waited(self, worker: int, began: float) -> None:
        """The present span has blocked for a message."""
        self._waiting += (ended := self._now()) - began
        if self._may_draw():
            self._details.append(Detail("wait", f"worker {worker}", began, ended))

    def messaged(self, key: MessageKey, *, sent: bool) -> None:
        if self._may_draw():
            (self._sent if sent else self._taken)[key] = self._now()

    def beside(self, what: str, name: str, began: float) -> None:
        """A compile, or the wait for a kernel."""
        if self._ended is None:
            self._details.append(Detail(what, name, began, self._now()))

    def moved(self, direction: str, nbytes: int, began: float) -> None:
        """A buffer has been spilled, or fetched back."""
        self.beside(direction, f"{nbytes:,} bytes", began)

    def end(self) -> Callable[[], Timeline]:
        """Gives a function that waits for the device."""
        # In this order, as a slow op may be closing its span on another thread.
        details, replayed, unfinished = self._details[:], dict(self._replayed), self._open
        spans, now, is_cut_short = self._spans[:], self._now(), self._ended is not None
        if unfinished is not None and not (spans and spans[-1][:3] == unfinished):
            spans.append((*unfinished, now, self._computing, self._waiting))
        ended = self._ended = self._ended or now
        stamps, last = self._stamps[:], self._backend.stamp() if self._stamps else None

        def timeline() -> Timeline:
            on_device = []
            if last is not None:
                self._backend.reach(last)
                reached, between = self._now(), self._backend.between
                for op_id, first, second in stamps:
                    began = reached - between(first, last)
                    on_device.append((op_id, began, began + between(first, second)))
            return Timeline(
                list(map(Span._make, spans)),
                details,
                on_device,
                replayed,
                self._sent,
                self._taken,
                dict(self.sent_bytes),
                self._began,
                ended,
                is_cut_short,
                now,
                time.time() - self._now(),
            )

        return timeline

    @property
    def draws(self) -> bool:
        """Whether it still takes details of the present op."""
        return self._ended is None and self._drawn[self._op] < DETAILS_A_RANK

    def _may_draw(self) -> bool:
        if not self.draws:
            return False
        self._drawn[self._op] += 1
        return True
