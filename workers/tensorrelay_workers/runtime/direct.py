"""A schedule as a device runs it with no word from the host: kernels, and groups of transfers beside them.

The host's channels buffer a message, whereas a transfer between devices waits for its other end. So what a
rank sends and what it next receives start together, which lets all ranks of a ring or an exchange go on.
"""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.backends.communicator import MESSAGE_BYTES, Transfer
from tensorrelay_workers.engine.op import Job
from tensorrelay_workers.protocol.region import Region, Scratch
from tensorrelay_workers.protocol.signature import READ, WRITE
from tensorrelay_workers.runtime.meeting import Meeting
from tensorrelay_workers.runtime.mover import Kernel
from tensorrelay_workers.runtime.paths import Path
from tensorrelay_workers.runtime.schedule import Action, Compute, Land, Pack, Receive, Schedule, Send


class Span(NamedTuple):
    """A transfer whose address is not known yet."""

    sends: bool
    worker: int
    slot: int
    offset: int
    nbytes: int


Group = list[Span]
Stage = Compute | Group | None
"""With None, the kernels that follow wait for the transfers."""


class _Message(NamedTuple):
    sends: bool
    worker: int
    regions: Sequence[Region]


def stages_of(schedule: Schedule) -> list[Stage]:
    """The schedule, which must be agreed, gains the kernels and the temporaries that these need."""
    lower = _at_once if schedule.params["small"] else _chunk_by_chunk
    stages = lower(schedule, [*_messages(schedule)])
    assert all(span.nbytes <= MESSAGE_BYTES for span in _spans(stages))
    return stages


def groups_of(outgoing: Mapping[int, Region], incoming: Mapping[int, Region]) -> list[Group]:
    """For contiguous regions, by worker. Each group has the next piece of every one of them."""
    pieces = (
        [
            Span(sends, worker, slot, layout.byte_offset + done, min(layout.nbytes - done, MESSAGE_BYTES))
            for done in range(0, layout.nbytes, MESSAGE_BYTES)
        ]
        for sends, regions in ((True, outgoing), (False, incoming))
        for worker, (slot, layout) in regions.items()
    )
    return [[*filter(None, group)] for group in itertools.zip_longest(*pieces)]


def _spans(stages: Sequence[Stage]) -> Iterator[Span]:
    return (span for stage in stages if isinstance(stage, list) for span in stage)


def transfers_of(
    group: Group, workers: Sequence[int], blocks: Mapping[int, Block] | Sequence[Block]
) -> list[Transfer]:
    return [
        Transfer(sends, workers.index(worker), blocks[slot].address + offset, nbytes)
        for sends, worker, slot, offset, nbytes in group
    ]


def run(
    meeting: Meeting,
    path: Path,
    stages: Sequence[Stage],
    blocks: Mapping[int, Block],
    kernels: Sequence[Kernel] = (),
    scalars: Sequence[Any] = (),
) -> Generator[Job | None, None, None]:
    """A rank's share of a collective, or of one of its exchanges, once all have committed to the path."""
    communicator = path.communicator
    assert communicator is not None

    def issue() -> None:
        with communicator.issuing():
            for stage in stages:
                if stage is None:
                    communicator.join()
                elif isinstance(stage, list):
                    communicator.start(transfers_of(stage, meeting.workers, blocks))
                else:
                    own = [blocks[slot] for slot in stage.slots]
                    kernels[stage.kernel].launch(own, scalars if stage.is_own else ())
        # An op that was queued behind a wait for a peer could block the loop, which has to hear of a death.
        if None in stages:
            communicator.await_kernels()

    spans = [*_spans(stages)]
    with path.dropped_on_failure():
        yield issue
        nbytes = sum(span.nbytes for span in spans)
        yield from meeting.mover.in_background("transfers", partial(communicator.await_transfers, nbytes))
        yield from meeting.share(None)
    count_sent(meeting, path, sum(span.nbytes for span in spans if span.sends))


def count_sent(meeting: Meeting, path: Path, nbytes: int) -> None:
    path.sent_bytes += nbytes
    meeting.mover.count(nbytes)


def _messages(schedule: Schedule) -> Iterator[Compute | _Message]:
    """Without those that only give leave to send more, or say that a rank has started."""
    items: dict[int, Region] = {}
    actions: Sequence[Action] = schedule.actions
    for at, action in enumerate(actions):
        names: Sequence[int] = ()
        if isinstance(action, Compute):
            yield action
        elif isinstance(action, Pack):
            items[action.item] = action.region
        elif isinstance(action, Send):
            names = action.items
        elif isinstance(action, Receive):
            following = (actions[later] for later in range(at + 1, len(actions)))
            lands: list[Any] = [*itertools.takewhile(lambda each: isinstance(each, Land), following)]
            items.update(lands)
            names = [land.item for land in lands]
        if isinstance(action, Send | Receive) and (
            regions := [items[name] for name in sorted(names) if items[name].layout.size]
        ):
            yield _Message(isinstance(action, Send), schedule.members[action.peer], regions)


def _copy(schedule: Schedule, dst: Region, src: Region) -> Compute:
    return schedule.kernel("copy", [("src", READ, src), ("dst", WRITE, dst)])


def _span(message: _Message, regions: Sequence[Region]) -> Span:
    first, last = regions[0].layout, regions[-1].layout
    nbytes = last.byte_offset + last.nbytes - first.byte_offset
    return Span(message.sends, message.worker, regions[0].slot, first.byte_offset, nbytes)


def _at_once(schedule: Schedule, pieces: Sequence[Compute | _Message]) -> list[Stage]:
    """Each message has memory of its own. So it is one transfer, and a receive can start ahead of the
    kernels that come before it, which then run while the data travels."""
    stages: list[Stage] = []
    group: Group = []
    is_sending = is_ahead = False
    for piece in pieces:
        if isinstance(piece, Compute):
            stages.append(piece)
            is_sending = False
            continue
        staged = [schedule.temporary(layout.dtype, layout.shape) for _, layout in piece.regions]
        pairs = [*zip(staged, piece.regions, strict=True)]
        if not group or (piece.sends and not is_sending):
            stages.insert(len(stages) if piece.sends else 0, group := [])
            is_ahead = True
        group.append(_span(piece, staged))
        if is_sending := piece.sends:
            stages[-1:-1] = [_copy(schedule, own, region) for own, region in pairs]
        else:
            stages += [None] * is_ahead + [_copy(schedule, region, own) for own, region in pairs]
            is_ahead = False
    return stages


def _chunk_by_chunk(schedule: Schedule, pieces: Sequence[Compute | _Message]) -> list[Stage]:
    """A chunk that lies in one piece goes from its tensor, and to its tensor."""
    stages: list[Stage] = []
    largest = max((piece.regions[0].layout.nbytes for piece in pieces if type(piece) is _Message), default=0)
    rooms: dict[bool, int] = {}
    leaving: Region | None = None
    is_ahead = False

    def compute(kernel: Compute) -> None:
        nonlocal is_ahead
        stages.extend([*[None] * is_ahead, kernel])
        is_ahead = False

    for piece in pieces:
        if isinstance(piece, Compute):
            compute(piece)
            leaving = None
            continue
        (region,) = piece.regions
        own, is_paired = region, leaving is not None and not piece.sends
        if not region.layout.is_contiguous or (leaving and is_paired and leaving.overlaps(region)):
            if piece.sends not in rooms:
                rooms[piece.sends] = schedule.temporary("uint8", (largest,)).layout.offset
            own = Scratch(rooms[piece.sends]).take(region.layout.dtype, region.layout.shape)
        if piece.sends and own is not region:
            compute(_copy(schedule, own, region))
        if is_paired and isinstance(group := stages[-1], list):
            group.append(_span(piece, [own]))
        else:
            stages.append([_span(piece, [own])])
        leaving, is_ahead = own if piece.sends else None, True
        if not piece.sends and own is not region:
            compute(_copy(schedule, region, own))
    return stages
