"""What the driver has yet to hear from a worker."""

from typing import Any

from tensorrelay_workers.protocol.failure import Failure


class Outcomes:
    def __init__(self) -> None:
        self.done: list[int] = []
        self.results: list[tuple[int, Any]] = []
        self.failed: list[tuple[int, Failure]] = []
        self.asking: list[int] = []
        self.stalled: list[tuple[int, Failure | None]] = []
        self.starved: list[int] = []
        self.wanted = False

    def __bool__(self) -> bool:
        return bool(self.done or self.results or self.failed or self.asking or self.stalled or self.starved)

    @property
    def pressing(self) -> bool:
        """Whether something may be waiting for it."""
        return bool(
            self.results
            or self.failed
            or self.asking
            or self.stalled
            or self.starved
            or (self.wanted and self.done)
        )

    def clear(self) -> None:
        for each in self.done, self.results, self.failed, self.asking, self.stalled, self.starved:
            each.clear()
        self.wanted = False

    def absorb(self, later: "Outcomes") -> None:
        self.done += later.done
        self.results += later.results
        self.failed += later.failed
        self.asking += later.asking
        self.stalled += later.stalled
        self.starved += later.starved
        self.wanted |= later.wanted
