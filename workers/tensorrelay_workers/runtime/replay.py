"""A worker's rank in a replay: it runs iteration after iteration, and agrees with its peers on when to stop.

Iterations go in *intervals*. Before each interval the members pass an offer up and down the collectives'
tree, and take the least: a number of iterations, OVER or CANCELLED. That one round shows that all have
started, keeps any from running far ahead, carries `until`, stops all after the same iteration, and lets none
complete before all have finished. Within an interval a worker waits only for the data that it needs.
"""

import dataclasses
from collections.abc import Callable, Generator, Iterator
from functools import partial

import numpy as np

from tensorrelay_workers.engine.op import Job, Op
from tensorrelay_workers.memory.store import Store
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.replay import Express, Stretch, Until
from tensorrelay_workers.runtime.direct import count_sent
from tensorrelay_workers.runtime.mailbox import Mailbox
from tensorrelay_workers.runtime.meeting import Meeting
from tensorrelay_workers.runtime.on_device import OnDevice
from tensorrelay_workers.runtime.paths import Path, Paths
from tensorrelay_workers.runtime.patterns import above, below
from tensorrelay_workers.runtime.recording import Kernels, Recording, Script
from tensorrelay_workers.runtime.schedule import Action, Receive, Send
from tensorrelay_workers.runtime.scheduler import Share

INTERVAL_SECONDS = 0.5
"""The longest interval. None is longer than the replay has run so far, or a tenth of this."""
INTERVAL_BYTES = 16 << 20
"""What a worker may send in an interval of several iterations, and so what may pile up at a slower peer."""
SLOW_SECONDS = 0.02
"""Kernels that take longer run off the loop."""
LEAST_GATED = 16
"""Iterations in an interval of a replay whose device looks at `until`, if time allows."""

OVER, CANCELLED = 0, -1
_OFFER = -1
"""An item that no schedule uses."""
_INSTANT = 1e-8


class Replay:
    def __init__(
        self,
        host: Host,
        store: Store,
        mailbox: Mailbox,
        meeting: Meeting,
        paths: Paths,
        share: Callable[[], Share],
        script: Script,
        recording: Recording,
        op: Op,
    ) -> None:
        self._host = host
        self._store = store
        self._backend = store.backend
        self._mailbox = mailbox
        self._meeting = meeting
        self._paths = paths
        self._mover = meeting.mover
        self._share = share
        self._script = script
        self._recording = recording
        self._op = op
        self._times: int = op.args[1]
        self._until: Until | None = None
        if op.args[2]:
            worker, slot, layout = op.args[2]
            self._until = Until(worker, slot, layout and Layout(*layout))
        self._was_on_device = False
        self._done = 0
        self._rounds = 0
        self._pace: float | None = None
        """Seconds an iteration, waits included. Each replay measures anew, as new inputs may be slower."""
        self._timed = 1
        """Iterations before this one run in Python, which times each stage."""
        self._began = host.now()
        self._breath_at = self._began + share().seconds

    def run(
        self, started: Callable[[], None], stall: Callable[[Failure], None]
    ) -> Generator[Job | None, None, int]:
        """Gives the number of iterations. `started` hears that it is about to write."""
        now = self._host.now
        iterations = yield from self._agree(is_set=False)
        while iterations > 0:
            started()
            began, before = now(), self._done
            is_set = yield from self._some(iterations)
            self._store.launches += (self._done - before) * self._script.launches
            if self._was_on_device:
                # The engine goes on with a rank whose job has ended before it admits any other op.
                yield from self._breathe()
            else:
                self._pace = max((now() - began) / (self._done - before), _INSTANT)
            iterations = yield from self._agree(is_set=is_set)
        self._account()
        if iterations == CANCELLED:
            if (asked := self._op.cancellation) is not None:
                stall(dataclasses.replace(asked, message=f"{asked.message} after {self._done:,} iterations"))
            while True:  # The driver breaks all ranks.
                yield None
        return self._done

    def _some(self, iterations: int) -> Generator[Job | None, None, bool]:
        """Runs an interval, and says whether this rank knows `until` to be set."""
        on_device, script, until = self._recording.on_device, self._script, self._until
        if on_device is not None and len(script.members) > 1 and (script.collectives or until):
            if path := (yield from self._paths.convene(self._meeting)):
                with path.dropped_on_failure():
                    return (yield from self._on_device(on_device, path, iterations))
            if self._was_on_device:  # The offers counted on that.
                self._was_on_device, iterations = False, 1
        elif on_device is not None and until is not None:
            return (yield from self._on_device(on_device, None, iterations))
        yield from self._interval(iterations)
        if until is not None and until.layout is not None:
            return (yield from self._is_set(until.slot, until.layout))
        # After its last iteration a GPU is left to catch up, so that the next op can be queued behind it.
        if self._backend.asynchronous and self._done < self._times:
            yield from self._mover.fence()
        return False

    def _on_device(self, on_device: OnDevice, path: Path | None, times: int) -> Generator[Job, None, bool]:
        """The agreement that follows shows that no rank's transfers have failed."""
        outcome: list[tuple[int, bool]] = []
        began, communicator = self._host.now(), None if path is None else path.communicator
        yield lambda: outcome.append(on_device.run(communicator, times, self._until))
        ((iterations, is_set),) = outcome
        self._done += iterations
        # Without the wait for its turn, which would shrink the intervals on a crowded worker to nothing.
        self._was_on_device, self._pace = True, max((self._host.now() - began) / iterations, _INSTANT)
        if path is not None:
            count_sent(self._meeting, path, iterations * on_device.sent)
        if (tracer := self._mailbox.tracer) is not None:
            tracer.computed(self._op.site, began, self._host.now())
        return is_set

    def _interval(self, iterations: int) -> Iterator[Job | None]:
        now, mover, stages = self._host.now, self._mover, self._recording.stages
        alone = stages[0] if len(stages) == 1 and type(stages[0]) is Kernels else None
        way = Stretch(self._op.collective, self._done, 0, self._done + iterations)
        express, count = self._express(way.iteration), 1
        while stages and way.iteration < way.end:
            if express is not None and express.takes[way.at]:
                if self._run_natively(express, way) > SLOW_SECONDS:
                    # A kernel has become slow. Which one shows in the next whole iteration, maybe of another
                    # interval.
                    express, self._timed = None, way.iteration + 2
                if now() >= self._breath_at:
                    yield from self._breathe()
                if way.iteration == way.end:
                    break
            if isinstance(stage := stages[way.at], Kernels):
                if alone is not None:
                    count = min(max(int(self._share().seconds / alone.seconds), 1), way.end - way.iteration)
                if stage.seconds > SLOW_SECONDS:
                    yield partial(self._launch, stage, count)
                else:
                    self._launch(stage, count)
            else:
                actions, members, blocks, number, kernels = stage
                yield from mover.run(
                    actions, members, blocks, kernels, way.iteration * self._script.collectives + number
                )
            way.at += 1
            if way.at == len(stages):
                way.iteration, way.at = way.iteration + count, 0
                if way.iteration == self._timed:
                    express = self._express(way.iteration)
            if now() >= self._breath_at:
                yield from self._breathe()
        self._done = way.end

    def _run_natively(self, express: Express, way: Stretch) -> float:
        """Gives the seconds by which it overran."""
        tracer, began = self._mailbox.tracer, self._host.now()
        way.seconds, way.patience = max(self._breath_at - began, 0), self._share().patience
        way.itemised = tracer is not None
        way.computed = way.waited = 0
        before = self._recording.sent_natively(way)
        self._mailbox.lend(way.collective, partial(express.run, way))
        self._mailbox.count(way.collective, self._recording.sent_natively(way) - before)
        if tracer is not None:
            tracer.passed(way.computed, way.waited)
        return self._host.now() - began - way.seconds - way.patience

    def _account(self) -> None:
        """Tells a trace which kernels the native loop's time went on."""
        if (tracer := self._mailbox.tracer) is not None and (express := self._recording.express) is not None:
            for stage, seconds in zip(self._recording.stages, express.take_seconds(), strict=True):
                if isinstance(stage, Kernels):
                    tracer.counted(stage.site, seconds)

    def _breathe(self) -> Iterator[None]:
        self._account()
        yield from self._mover.breathe()
        self._breath_at = self._host.now() + self._share().seconds

    def _express(self, iteration: int) -> Express | None:
        """Only once an iteration in Python has shown that no kernel needs to be off the loop."""
        slow = any(type(each) is Kernels and each.seconds > SLOW_SECONDS for each in self._recording.stages)
        return None if slow or iteration < self._timed else self._recording.express

    def _launch(self, stage: Kernels, count: int) -> None:
        began = self._host.now()
        stage.command_buffer(count)
        stage.seconds = ((ended := self._host.now()) - began) / count or _INSTANT
        if self._mailbox.tracer is not None:
            self._mailbox.tracer.computed(stage.site, began, ended)

    def _is_set(self, slot: int, layout: Layout) -> Generator[None, None, bool]:
        value = self._backend.download(self._recording.blocks[slot], layout)
        if self._backend.asynchronous:
            yield from self._mover.fence()
        return bool(value)

    def _offer(self, *, is_set: bool) -> int:
        left, pace = self._times - self._done, self._pace
        if is_set or not left:
            return OVER
        if self._op.cancellation is not None:
            return CANCELLED
        if pace is None:
            return 1
        on_device = self._recording.on_device if self._was_on_device else None
        if self._until is not None:
            if on_device is None or not on_device.is_gated(self._until):
                return 1
            # The iterations after the last one are launched for nothing.
            left = min(left, max(self._done, LEAST_GATED))
        if on_device is None:
            left = min(left, INTERVAL_BYTES // (self._script.sent or 1))
            seconds = min(max(self._host.now() - self._began, INTERVAL_SECONDS / 10), INTERVAL_SECONDS)
        else:
            seconds = self._share().on_device
        return max(min(left, int(seconds / pace)), 1)

    def _agree(self, *, is_set: bool) -> Generator[Job | None, None, int]:
        least, rank, size = self._offer(is_set=is_set), self._script.rank, len(self._script.members)
        if size == 1:
            return least
        self._rounds += 1
        children, parent = below(rank, size), above(rank)
        for child in children:
            least = yield from self._pass(least, Receive(child, 0))
        least = yield from self._pass(least, Send(parent, 0, (_OFFER,)), Receive(parent, 0))
        if children:
            yield from self._pass(least, *(Send(child, 0, (_OFFER,)) for child in children))
        return least

    def _pass(self, least: int, *actions: Action) -> Generator[Job | None, None, int]:
        mover = self._mover
        mover.items[_OFFER] = np.array([least], np.int64)
        yield from mover.run(actions, self._script.members, {}, (), -self._rounds)
        return min(least, int(mover.items.pop(_OFFER).view(np.int64)[0]))
