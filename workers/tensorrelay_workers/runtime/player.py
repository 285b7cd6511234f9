"""Runs templates, and small collectives by themselves, natively where it can and else leg by leg from Python.

It sends the very messages that a rank in `ranks.py` does, so a peer need not know which of them it talks to.
Where a message is late, it hands the rank over in the middle.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.engine.op import Step
from tensorrelay_workers.engine.templates import Cursor, Played, Template
from tensorrelay_workers.loading.loader import Loader
from tensorrelay_workers.memory.store import Store
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.payload import bytes_of
from tensorrelay_workers.protocol.replay import Express, Stretch
from tensorrelay_workers.protocol.template import FREE, Row
from tensorrelay_workers.runtime.legs import Passing
from tensorrelay_workers.runtime.mailbox import Mailbox
from tensorrelay_workers.runtime.ranks import Ranks
from tensorrelay_workers.runtime.segment import Segment, begins_segment

SLICE_SECONDS = 0.005
"""After this it starts no other op, so that the worker can look at the outside."""
PATIENCE = 0.005
"""Seconds for which it blocks for a message."""
MOST_PACE = 10
"""Both grow with the longest op, by up to this factor: a peer is often late by a few of those, and
each stop costs all of its peers time."""
PACED_SECONDS = 1.0
"""For how long that lasts after a template."""
SLOW_SECONDS = 0.02
WARM_OPS = 256
"""The native loop is a kernel too, which is loaded once this many ops could have used it."""
LEAST_OPS = 3
"""Fewer kernels are launched faster one by one."""


class _Compiled:
    """A template's segments. Rows that are in none go through the engine."""

    def __init__(self, template: Template, step_of: Callable[[int], Step], plays_ranks: bool) -> None:
        rows = template.rows
        steps = [None if row.offset == FREE else step_of(row.form) for row in rows]
        self.unready = {step for step in steps if step and not step.is_playable}
        self.segments: list[Segment | None] = []
        """By row."""
        start, seen = 0, set[int]()

        def cut(stop: int) -> None:
            ops = [step for step in steps[start:stop] if step]
            is_worth = len(ops) >= LEAST_OPS or any(step.is_collective for step in ops)
            self.segments += [Segment(rows[start:stop], steps[start:stop], start) if is_worth else None] * (
                stop - start
            )

        for at, (row, step) in enumerate(zip(rows, steps, strict=True)):
            if step and (step in self.unready or (step.is_collective and not plays_ranks)):
                cut(at)
                self.segments.append(None)
                start = at + 1
            elif step and begins_segment(row, step, seen):
                cut(at)
                start = at
            seen.update(row.slots)
        cut(len(rows))


class Player:
    def __init__(self, host: Host, store: Store, mailbox: Mailbox, ranks: Ranks, loader: Loader) -> None:
        self._now = host.now
        self._store = store
        self._backend = store.backend
        self._mailbox = mailbox
        self._ranks = ranks
        self._loader = loader
        self._programs: Sequence[Any] | None = None
        self._ops = 0
        self._pace, self._paced_until = 1.0, 0.0

    @property
    def pace(self) -> float:
        """The factor on its times, from the latest template if that is recent."""
        if self._pace > 1 and self._now() > self._paced_until:
            self._pace = 1.0
        return self._pace

    def play(self, cursor: Cursor, limit: int, step_of: Callable[[int], Step]) -> Played:
        template, at = cursor.template, cursor.at
        if template.runs < 3 or self._mailbox.tracer is not None:
            return Played(at, 0, len(template.rows) - at)
        compiled = template.compiled
        if compiled is None or (
            not at and compiled.unready and any(step.is_playable for step in compiled.unready)
        ):
            compiled = template.compiled = _Compiled(template, step_of, not self._backend.asynchronous)
        if (segment := compiled.segments[at]) is None:
            stop = next(
                (row for row in range(at, len(template.rows)) if compiled.segments[row]), len(template.rows)
            )
            return Played(at, 0, stop - at)
        if any(step.slow for step in segment.steps):
            template.compiled = None
            return Played(at, 0, segment.stop - at)
        self._pace = min(1 + 1e-5 * max(step.cost for step in segment.steps) / PATIENCE, MOST_PACE)
        self._paced_until = self._now() + PACED_SECONDS
        return self._play(
            segment,
            at,
            min(limit, segment.stop),
            cursor.first,
            cursor.ids,
            cursor.packed,
            lambda: cursor.values,
        )

    def play_alone(self, step: Step, op_id: int, buffers: Sequence[int], scalars: Sequence[Any]) -> Played:
        if self._mailbox.tracer is not None or self._backend.asynchronous:
            return Played(0, 0, 1)
        # Ops with different counts of scalars share a rank that only sends, whose shifts follow them.
        if (segment := step.alone.get(count := len(scalars))) is None:
            row = Row(0, 0, range(len(buffers)), range(count), 0)
            segment = step.alone[count] = Segment([row], [step], 0)
        return self._play(segment, 0, 1, op_id, buffers, None, lambda: scalars)

    def _play(
        self,
        segment: Segment,
        row: int,
        limit: int,
        first: int,
        ids: Sequence[int],
        packed: bytes | None,
        values: Callable[[], Sequence[Any]],
    ) -> Played:
        store, began = self._store, self._now()
        segment.uses += 1
        try:
            segment.rebind(packed, values)
            if not segment.is_recorded and segment.uses > 1 and self._is_warm(limit - row):
                segment.record(self._backend, self._programs or (), self._mailbox.index, values())
        except Exception:  # The op fails by itself for the same reason.
            segment.express, segment.is_recorded = None, True
            return Played(row, 0, segment.stop - row)
        if (memory := segment.take(store, ids, first, row)) is None:
            return Played(row, 0, segment.stop - row)
        most, patience = SLICE_SECONDS * (pace := self.pace), PATIENCE * pace
        way = Stretch(first, 0, segment.first_legs[row - segment.start], 1, most, patience)
        end = segment.first_legs[limit - segment.start]
        is_stuck = not self._go(segment, way, end, memory.blocks, values, began + most)
        stop = min(segment.row_at(way.at), limit)
        rest = (
            [leg.work.actions for leg in segment.legs[way.at : segment.first_legs[stop + 1 - segment.start]]]
            if is_stuck
            else []
        )
        is_midway = any(rest)
        fresh = segment.give_back(store, ids, first, memory, stop, is_midway)
        store.launches += segment.launches[stop - segment.start] - segment.launches[row - segment.start]
        if is_midway:
            self._ranks.take_over([action for actions in rest for action in actions], fresh)
        if segment.has_hops and (done := segment.first_legs[stop - segment.start]):
            self._mailbox.pass_over(first + segment.legs[done - 1].offset)
        seconds = self._now() - began
        if seconds > most + patience + SLOW_SECONDS:
            for step in segment.steps:
                step.note_time(is_brief=False)
        return Played(stop, seconds * 1e6, is_stuck, is_midway)

    def _is_warm(self, ops: int) -> bool:
        if self._programs is None:
            before, self._ops = self._ops, self._ops + ops
            if before < WARM_OPS <= self._ops:
                kernels = self._backend.recorder().kernels
                self._programs = self._loader.programs(kernels)
                if self._programs is None:  # If it cannot be had, Python goes on doing its work.
                    self._loader.load(kernels, lambda programs, _: setattr(self, "_programs", programs))
        return self._programs is not None

    def _go(
        self,
        segment: Segment,
        way: Stretch,
        end: int,
        blocks: Sequence[Block],
        values: Callable[[], Sequence[Any]],
        deadline: float,
    ) -> bool:
        """Runs legs until the end, or an op after the deadline. False if it stops at one that it cannot."""
        express, legs, now = segment.express, segment.legs, self._now
        if express is not None:
            express.move(segment.addresses(blocks, values))
        while (at := way.at) < end:
            way.waited = 0
            is_far = type(work := legs[at].work) is Passing and not self._mailbox.is_near(work.worker)
            if express is not None and express.takes[at] and not is_far:
                way.seconds = max(deadline - now(), 0)
                self._run_natively(segment, express, way, end)
            if way.at == at or (
                way.waited >= way.patience and way.at < end and type(legs[way.at].work) is Passing
            ):
                if not self._run_leg(segment, way, blocks, values):
                    return False
                way.at += 1
            if way.at < end and now() >= deadline and legs[way.at].row != legs[way.at - 1].row:
                break
        return True

    def _run_natively(self, segment: Segment, express: Express, way: Stretch, end: int) -> None:
        way.stop, mailbox, start = end, self._mailbox, way.at
        if not segment.meets_hop[start]:
            express.run(way, None)
            return
        # It sees only the messages that are still in a ring.
        for collective, sender, step in mailbox.arrivals():
            at = segment.receives.get((collective - way.collective, sender, step), end)
            way.stop = at if start <= at < way.stop else way.stop
        if way.stop > start and not mailbox.borrow(partial(express.run, way)):
            express.run(way, None)
        mailbox.sent_bytes += segment.sent[way.at] - segment.sent[start]

    def _run_leg(
        self, segment: Segment, way: Stretch, blocks: Sequence[Block], values: Callable[[], Sequence[Any]]
    ) -> bool:
        leg, backend, mailbox = segment.legs[way.at], self._backend, self._mailbox
        work, count = leg.work, len(blocks)
        own = [
            blocks[place] if place < count else segment.window(place, blocks, values())
            for place in leg.places
        ]
        if not isinstance(work, Passing):
            scalars = [*map(values().__getitem__, leg.args)] if work.is_own else ()
            try:
                work.kernel.launch([own[at] for at in work.operands], scalars)
            except Exception:  # It has written nothing, and fails again where the engine sees it.
                return False
            return True
        collective, step = way.collective + leg.offset, (0, work.step)
        if work.sends:
            if mailbox.addresses.get(work.worker) is None:
                return False
            payloads = [bytes_of(backend.download(own[at], layout)) for at, layout in work.regions]
            mailbox.send(collective, work.worker, step, work.items, payloads)
            return True
        mailbox.open(collective)
        patience = 0 if way.waited >= way.patience else way.patience
        message = mailbox.wait(collective, work.worker, step, True, patience)
        if message is None:
            return False
        for payload, (at, layout) in zip(message.payloads, work.regions, strict=True):
            backend.upload(own[at], layout, np.ndarray(layout.shape, DTYPES[layout.dtype], payload))
        return True
