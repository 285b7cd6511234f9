"""Keeps the copies of a replicated tensor from being used as one while they differ.

Only a user who holds the copies apart, through `.shards` or `from_shards`, can write some and not others. So
tracking starts there. Each copy's writes are counted, and the whole is usable while the counts are equal.

Within a capture the steps are recorded, and taken by each replay.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from tensorrelay._core.capture import Capture
from tensorrelay._core.handle import Buffer, Handle
from tensorrelay._core.site import op_of
from tensorrelay_workers.backends.staging import overlaps
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, Operand

View: TypeAlias = tuple[Buffer, Layout]
Step: TypeAlias = Callable[[], None]


class Writes(NamedTuple):
    number: int = 0
    site: str = ""
    """That of the latest."""


class Replicas:
    """The parts of several buffers that hold equal values."""

    __slots__ = ("parts", "writes")

    def __init__(self, parts: dict[Buffer, Layout]) -> None:
        self.parts = parts
        self.writes = dict.fromkeys(parts, Writes())

    def touches(self, buffer: Buffer, layout: Layout) -> bool:
        part = self.parts.get(buffer)
        if part is None or part.size == part.capacity:
            return part is not None and layout.size > 0
        return overlaps(Operand("", READ, 0, part), Operand("", READ, 0, layout))

    def is_covered(self, buffer: Buffer, layout: Layout) -> bool:
        """For a view that can be written, and so repeats no element."""
        return layout == self.parts[buffer] or layout.size == layout.capacity

    def place(self, buffer: Buffer, layout: Layout) -> Layout:
        """Equal for two views of the same elements of different copies."""
        return layout._replace(offset=layout.offset - self.parts[buffer].offset, capacity=0)


def expose(copies: Sequence[Handle]) -> None:
    """The user is given the copies of a replicated tensor."""
    if len(copies) > 1 and not any(_of(_views(copies))):
        _track({each._buffer: _all_of(each._layout) for each in copies})


def declare(copies: Sequence[Handle]) -> None:
    """The user promises that these are equal."""
    parts = dict(_views(copies))
    if len(copies) > 1 and not any(group.parts == parts for group in copies[0]._buffer.replicas):
        _track(parts)
    overwritten(copies)


def _track(parts: dict[Buffer, Layout]) -> None:
    group = Replicas(parts)
    for buffer in parts:
        living = [other for other in buffer.replicas if sum(not each.freed for each in other.parts) > 1]
        buffer.replicas = (*living, group)


def _all_of(layout: Layout) -> Layout:
    return Layout.dense(layout.dtype, (layout.capacity,))


def is_copy(handle: Handle) -> bool:
    return any(group.touches(handle._buffer, handle._layout) for group in handle._buffer.replicas)


def extent(copies: Sequence[Handle]) -> list[Layout]:
    """All that is replicated along with these views."""
    group = next(_of(_views(copies)), None)
    return [_all_of(each._layout) if group is None else group.parts[each._buffer] for each in copies]


# What ops do


def written(site: str, handles: Sequence[Handle]) -> None:
    """One op writes these."""
    _take(handles, partial(_count, site, _views(handles)))


def unchanged(handle: Handle) -> None:
    """The write just counted leaves its values as they were."""
    _count("", _views((handle,)), -1)


def overwritten(copies: Sequence[Handle]) -> None:
    """These views have all been given the same values."""
    if len(copies) > 1 and (copies[0]._buffer.replicas or copies[0]._buffer.driver.captures):
        _take(copies, partial(_level, _views(copies)))


def copied(source: Handle, targets: Sequence[Handle]) -> None:
    """The write just counted for each target was a copy of `source`."""
    if source._buffer.replicas:
        _take(targets, partial(_inherit, (source._buffer, source._layout), _views(targets)))


def require_equal(site: str, copies: Sequence[Handle]) -> None:
    """An op is about to read these as one tensor."""
    if len(copies) > 1 and (copies[0]._buffer.replicas or copies[0]._buffer.driver.captures):
        _take(copies, partial(_require_equal, site, _views(copies)))


def replay(capture: Capture, written: Sequence[Buffer], times: int) -> Step:
    """Takes a graph's steps, or raises and takes none. Gives what undoes them."""
    before = {
        group: dict(group.writes) for buffer in (*written, *capture.replicated) for group in buffer.replicas
    }

    def undo() -> None:
        for group, writes in before.items():
            group.writes = writes

    try:
        # The second iteration shows what one leaves for the next.
        for _ in range(min(times, 2) if before else 0):
            for step in capture.replica_steps:
                step()
            for buffer in written:
                # These became copies only after the capture.
                for group in set(buffer.replicas) - capture.replicated.get(buffer, set()):
                    group.writes[buffer] = Writes(group.writes[buffer].number + 1, capture.site)
    except BaseException:
        undo()
        raise
    return undo


def _take(handles: Sequence[Handle], step: Step) -> None:
    buffer = handles[0]._buffer
    with buffer.driver.lock:
        if (capture := buffer.driver.capture()) is None:
            step()
        elif buffer.capture is not capture or buffer.replicas:
            capture.replica_steps.append(step)
            for handle in handles:
                capture.replicated.setdefault(handle._buffer, set()).update(handle._buffer.replicas)


def _views(handles: Iterable[Handle]) -> list[View]:
    return [(handle._buffer, handle._layout) for handle in handles]


def _of(views: Sequence[View]) -> Iterator[Replicas]:
    """The groups of which these are copies."""
    return (group for group in views[0][0].replicas if all(group.touches(*view) for view in views))


def _count(site: str, views: Sequence[View], more: int = 1) -> None:
    for group, buffer in {
        (group, view[0]) for view in views for group in view[0].replicas if group.touches(*view)
    }:
        group.writes[buffer] = Writes(group.writes[buffer].number + more, site or group.writes[buffer].site)


def _level(views: Sequence[View]) -> None:
    for group in _of(views):
        if len(views) == len(group.parts) and all(group.is_covered(*view) for view in views):
            group.writes = dict.fromkeys(group.parts, Writes())


def _inherit(source: View, targets: Sequence[View]) -> None:
    for target in targets:
        for group in _of((source, target)):
            if source[0] is not target[0] and group.place(*source) == group.place(*target):
                given, own = group.writes[source[0]], group.writes[target[0]]
                if group.is_covered(*target) or given.number >= own.number:
                    group.writes[target[0]] = given
                else:
                    group.writes[target[0]] = own._replace(number=own.number - 1)


def _require_equal(site: str, views: Sequence[View]) -> None:
    for group in _of(views):
        writes = {buffer.lane.index: group.writes[buffer] for buffer, _ in views}
        ahead, behind = max(writes, key=writes.__getitem__), min(writes, key=writes.__getitem__)
        if writes[ahead].number != writes[behind].number:
            raise UsageError(
                f"{op_of(site)}: the copies of a replicated tensor differ: {writes[ahead].site} wrote the "
                f"one on worker {ahead}, and nothing wrote the one on worker {behind} to match. Write the "
                "whole tensor or each of its shards, or spread one with ex.broadcast(tensor.shards, root)"
            )
