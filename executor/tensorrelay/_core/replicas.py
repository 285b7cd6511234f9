"""Tracks which copies of a replicated tensor have been written apart from the others.

Only a user who holds the copies, through `.shards` or `from_shards`, can do that, so tracking starts there.
`_ops/replicas.py` acts on it when the tensor is next used as a whole. All of it runs under the driver's lock.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorrelay._core.handle import Buffer, Handle
from tensorrelay_workers.backends.staging import overlaps
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, Operand

View: TypeAlias = tuple[Buffer, Layout]


@dataclass(slots=True)
class Doubt:
    """What has happened to some copies since they were last known to be equal."""

    written: dict[Buffer, str] = field(default_factory=dict)
    """With the site of the latest write."""
    lent: str = ""
    """The site of a user's function that was given one to read, and may have written it."""

    def __bool__(self) -> bool:
        return bool(self.written or self.lent)


class Replicas:
    """The parts of several buffers that are to hold equal values."""

    __slots__ = ("doubt", "parts")

    def __init__(self, parts: dict[Buffer, Layout]) -> None:
        self.parts = parts
        self.doubt = Doubt()

    @property
    def current(self) -> Doubt:
        """A capture has a doubt of its own, which starts empty: its ops do not run yet."""
        capture = next(iter(self.parts)).driver.capture()
        return self.doubt if capture is None else capture.doubts.setdefault(self, Doubt())

    def clear(self) -> None:
        """The copies are equal from here on."""
        if (capture := next(iter(self.parts)).driver.capture()) is None:
            self.doubt = Doubt()
        else:
            capture.doubts[self] = Doubt()
            capture.cleared.add(self)

    def touches(self, buffer: Buffer, layout: Layout) -> bool:
        part = self.parts.get(buffer)
        if part is None or part.size == part.capacity:
            return part is not None and layout.size > 0
        return overlaps(Operand("", READ, 0, part), Operand("", READ, 0, layout))


def expose(copies: Sequence[Handle]) -> None:
    """The user is given the copies of a replicated tensor."""
    if len(copies) > 1 and not groups_of(views(copies)):
        _track({each._buffer: each._layout.whole for each in copies})


def declare(copies: Sequence[Handle]) -> None:
    """The user promises that these are equal."""
    parts = dict(views(copies))
    if len(copies) > 1 and not any(group.parts == parts for group in copies[0]._buffer.replicas):
        _track(parts)
    overwritten(copies)


def written(site: str, handles: Iterable[Handle]) -> None:
    for buffer, layout in views(handles):
        for group in buffer.replicas:
            if group.touches(buffer, layout):
                group.current.written[buffer] = site


def lent(site: str, handle: Handle) -> None:
    for group in handle._buffer.replicas:
        if group.touches(handle._buffer, handle._layout):
            group.current.lent = site


def copied(site: str, source: Handle, target: Handle) -> None:
    """A copy from one to another has brought both into line, or else a comparison will show it."""
    for group in groups_of(views((source, target))):
        if source._buffer is not target._buffer:
            group.current.written.setdefault(source._buffer, site)


def overwritten(copies: Sequence[Handle]) -> None:
    """These views have all been given the same values."""
    for group in groups_of(views(copies)):
        if len(copies) == len(group.parts) and all(
            layout == group.parts[buffer] or layout.size == layout.capacity
            for buffer, layout in views(copies)
        ):
            group.clear()


def groups_of(copies: Sequence[View]) -> list[Replicas]:
    """Those in which each of these views lies."""
    return [group for group in copies[0][0].replicas if all(group.touches(*view) for view in copies)]


def views(handles: Iterable[Handle]) -> list[View]:
    return [(handle._buffer, handle._layout) for handle in handles]


def _track(parts: dict[Buffer, Layout]) -> None:
    group = Replicas(parts)
    for buffer in parts:
        living = [other for other in buffer.replicas if sum(not each.freed for each in other.parts) > 1]
        buffer.replicas = (*living, group)
