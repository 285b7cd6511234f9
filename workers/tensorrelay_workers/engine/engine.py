"""Runs one worker's instructions in program order, letting those pass that depend on nothing held."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from tensorrelay_workers.engine.admission import CrowdedError
from tensorrelay_workers.engine.held import Held
from tensorrelay_workers.engine.op import Op, Run, Step
from tensorrelay_workers.engine.roles import Actions, Ranks
from tensorrelay_workers.engine.templates import Cursor, Played, Player, Template
from tensorrelay_workers.engine.waits import lacks
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Control, Instruction, Note, count_ops
from tensorrelay_workers.protocol.questions import Waits
from tensorrelay_workers.protocol.template import FREE

SLICE = 5_000
"""Microseconds of work, by the steps' guesses, between two looks at the outside."""
_STRIDE = 16
"""Rows of a template that become instructions at a time, while the rest may yet be played."""
_FREE = Note.FREE.value


def _buffers_of(queue: Iterable[tuple[int, Instruction]]) -> Iterator[int]:
    for op_id, (form, buffers, *_) in queue:
        if op_id > 0 or form == Note.RUN:
            yield from buffers


class Engine(Held):
    def __init__(self, actions: Actions, ranks: Ranks, player: Player) -> None:
        super().__init__(actions, ranks)
        self.admitted = 0
        self.fed = False
        """Whether messages have been resolving its ops' dependencies of late."""
        self._player = player
        self._queue: deque[tuple[int, Instruction]] = deque()
        self._cursor: Cursor | None = None
        self._expanded: deque[tuple[int, Instruction]] = deque()
        """These come first, then the rest of the cursor's template, and then the queue."""
        self._slice_began = 0
        self._names: dict[int, Any] = {}
        self._last = 0
        """The latest op admitted."""
        self._early: dict[int, list[tuple[int, int, Any]]] = {}
        """Controls that overtook their op."""
        self._untracked: Instruction | None = None
        """That of the running op, if it is not tracked."""

    @property
    def runnable(self) -> bool:
        if (pinned := self._ranks.pinned) is not None:
            return self.running is None and self._under_way[pinned.id]
        has_next = (self._queue or self._expanded or self._cursor) and not self.lookahead.is_pausing
        return self.running is None and bool(self._ready or self._garbage or has_next)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def expecting(self) -> bool:
        """Whether its latest op is held while messages are coming, so that more will end soon."""
        return (self.fed or bool(self._under_way)) and self._last in self._held

    def waits(self) -> Waits:
        running = self.running.id if self.running else 0
        return Waits(self._last, running, lacks(self._held, self._tracker, set(self.admission.parked)))

    def backlog(self) -> tuple[int, int, Op | None]:
        """How many ops are queued, how many are held, and one that is under way. Any thread may ask."""
        running, held, ranks = self.running, self._held.copy(), self._under_way.copy()
        started = [op for op in (running, *map(held.get, ranks)) if op is not None]
        waiting = len(held) - len({op.id for op in started if op.id in held})
        cursor, queued = (
            self._cursor,
            count_ops(op_id for op_id, _ in (*self._expanded.copy(), *self._queue.copy())),
        )
        return queued + (cursor.ops_left if cursor else 0), waiting, next(iter(started), None)

    def upcoming(self) -> Iterator[int]:
        """The buffers of the ops that have not ended, in program order. A slow op's thread may ask."""
        for op in self._held.copy().values():
            yield from op.buffers
        yield from _buffers_of(self._expanded.copy())
        if (cursor := self._cursor) is not None:
            for row in cursor.template.rows[cursor.at :]:
                if row.offset != FREE:
                    yield from map(cursor.ids.__getitem__, row.slots)
        yield from _buffers_of(self._queue.copy())

    def submit(self, instructions: Iterable[tuple[int, Instruction]]) -> None:
        self._queue.extend(instructions)

    def control(self, kind: int, op_id: int, external: int, value: Any) -> None:
        if kind == Control.GIVE_UP:
            self.admission.give_up()
        elif op_id in self._held:
            self._apply(self._held[op_id], kind, external, value)
            self._unwind()
        elif op_id <= self._last:
            self.outcomes.wanted |= kind == Control.WANT
            if kind == Control.WANT and self.running is not None and self.running.id == op_id:
                self._wanted.add(op_id)
        elif kind == Control.ABORT or (isinstance(value, Failure) and value.urgent):
            self._doom(op_id, value)
        elif op_id not in self._doomed:
            self._early.setdefault(op_id, []).append((kind, external, value))

    def feed(self, op_id: int, external: int, value: Any) -> None:
        """Takes a message for an external dependency."""
        self.fed = True
        self.control(Control.RESOLVE, op_id, external, value)

    def finished(self, op: Op, result: Any, error: BaseException | None) -> None:
        self.running = None
        failure = None if error is None else self._actions.explain(error, op.id, op.site)
        if (instruction := self._untracked) is not None:
            self._untracked = None
            if failure is not None:
                self._admit(op.id, instruction, op.step, failure)
            else:
                self._announce(op.id, result)
        elif not op.step.is_collective:
            if not self._try_later(op, error):
                self._end(op, result, failure)
                self._unwind()
        elif failure is None:
            self.wake(op)
        elif op.id in self._held:
            self._stall(op, failure)

    def work(self) -> None:
        """Does one slice of what can be done now."""
        budget: float = SLICE
        self._slice_began = self._last
        while self.running is None:
            # Memory goes back before anything else can ask for it.
            while self._garbage:
                self._actions.free(self._garbage.pop())
            if self.admission.parked and (
                op := self.admission.unpark(frees_pending=self._tracker.orphans > 0)
            ):
                heapq.heappush(self._ready, op.id)
            if budget <= 0 or not self.runnable:
                return
            if (pinned := self._ranks.pinned) is not None:
                self._ready.remove(pinned.id)
                heapq.heapify(self._ready)
                budget -= self._run(pinned)
            elif self._ready:
                if op := self._held.get(heapq.heappop(self._ready)):
                    budget -= self._run(op)
            elif self._expanded:
                budget = self._stream(self._expanded, budget)
            elif self._cursor is not None:
                budget = self._follow(self._cursor, budget)
            else:
                queued = len(self._queue)
                budget = self._stream(self._queue, budget)
                self.admitted += queued - len(self._queue)

    def _step_of(self, form: int) -> Step:
        signature = self._names[form]
        return self._actions.steps.get(signature) or self._actions.prepare(signature)

    def _stream(self, queue: deque[tuple[int, Instruction]], budget: float) -> float:
        """Runs instructions straight off a queue, until one has to be tracked."""
        steps, done = self._actions.steps, self.outcomes.done
        names, tracked = self._names, self._tracker.queues
        early, doomed, held, resident = self._early, self._doomed, self._held, self._actions.resident
        while queue and budget > 0:
            op_id, instruction = queue.popleft()
            form, buffers, args, after, externals, site = instruction
            if op_id <= 0:
                if form == _FREE and not (held or tracked):
                    self._actions.free(buffers[0])
                    budget -= 1
                    continue
                self._note(form, buffers, args)
                return budget - 1
            signature = names[form]
            step = steps.get(signature) or self._actions.prepare(signature)
            run = step.quick
            is_blocked = (
                externals
                or (tracked and not tracked.keys().isdisjoint(buffers))
                or (early and op_id in early)
                or (doomed and op_id in doomed)
                or (after and any(other in held or other in self._failed for other in after))
            )
            if run is None and step.is_collective and step.lower and not (is_blocked or held):
                if self._must_report():
                    queue.appendleft((op_id, instruction))
                    return 0
                self._last = self.current = op_id
                played = self._player.play_alone(step, op_id, buffers, args[1:])
                budget -= played.microseconds
                if played.stop:
                    done.append(op_id)
                    continue
                self._hand_over(op_id, instruction, step, played)
                return budget
            self._last = self.current = op_id
            budget -= step.cost
            if (
                run is None
                and step.slow
                and step.run
                and not (is_blocked or held or step.is_collective or step.screen)
            ):
                # Nothing is admitted while it runs, so nothing can need its buffers.
                self._untracked = instruction
                self._start(
                    Op(op_id, step, buffers, args, 0, names[site]), partial(step.run, buffers, args, ())
                )
                return budget
            if run is None or is_blocked or (held and (step.drains or not all(map(resident, buffers)))):
                self._admit(op_id, instruction, step)
                return budget
            try:
                result = run(buffers, args, ())
            except CrowdedError:  # It tries again as a tracked op, which can wait.
                self._admit(op_id, instruction, step)
                return budget
            except Exception as error:
                self._admit(op_id, instruction, step, self._actions.explain(error, op_id, names[site]))
                return budget
            if result is None:
                done.append(op_id)
            else:
                self.outcomes.results.append((op_id, result))
        return budget

    def _screen(self, op: Op, screen: Run) -> None:
        # Rows that are admitted behind a held op are launched one by one, which costs more than a short
        # pause.
        if self._cursor is not None:
            self.lookahead.started(op.id)
        super()._screen(op, screen)

    def _must_report(self) -> bool:
        """Before it may block for a peer: whether someone waits for news that has had no chance to go."""
        return self.outcomes.pressing and self._slice_began != self._last

    def _follow(self, cursor: Cursor, budget: float) -> float:
        """Takes some rows of a template. Where anything is amiss, they become instructions like any other."""
        rows, tracked = len(cursor.template.rows), self._tracker.queues
        if self._held or (tracked and not tracked.keys().isdisjoint(cursor.ids)):
            played = Played(cursor.at, 0, _STRIDE)
        elif self._must_report():
            return 0
        else:
            touched = [op_id for op_id in (*self._early, *self._doomed) if op_id > self._last]
            limit = cursor.row_of(min(touched)) if touched else rows
            played = (
                self._player.play(cursor, limit, self._step_of) if limit > cursor.at else Played(limit, 0, 1)
            )
        if done := cursor.op_ids(cursor.at, played.stop):
            self.outcomes.done += done
            self._last = self.current = done[-1]
        cursor.at = played.stop
        if played.plain:
            self._expanded += cursor.expand(min(cursor.at + played.plain, rows), self._step_of)
        if cursor.at == rows:
            self._cursor = None
        if played.is_midway:
            op_id, instruction = self._expanded.popleft()
            self._last = self.current = op_id
            self._hand_over(op_id, instruction, self._step_of(instruction[0]), played)
        return budget - played.microseconds - 1

    def _hand_over(self, op_id: int, instruction: Instruction, step: Step, played: Played) -> None:
        self._admit(op_id, instruction, step)
        if played.is_midway:  # Its peers may count on it already, so no control may find it unstarted.
            self._ready.clear()
            self._run(self._held[op_id])

    def _note(self, kind: int, ids: Sequence[int], value: Any) -> None:
        if kind == Note.RUN:
            number, first, packed = value
            if type(template := self._names[number]) is not Template:
                template = self._names[number] = Template(*template)
            template.runs += 1
            self._cursor = Cursor(template, ids, first, packed)
        elif kind == Note.UNNAME:
            self._names.clear()
        else:
            for number in ids:
                if kind == Note.FREE:
                    self._tracker.orphan(number)
                elif kind == Note.FORGET:
                    self._failed.pop(number, None)
                else:
                    self._names[number] = value

    def _doom(self, op_id: int, failure: Failure) -> None:
        """The token settles now; the op poisons its outputs when its place in the program comes."""
        if op_id not in self._doomed:
            self._doomed[op_id] = failure
            self._early.pop(op_id, None)
            self.outcomes.failed.append((op_id, failure))

    def _admit(
        self, op_id: int, instruction: Instruction, step: Step, failure: Failure | None = None
    ) -> None:
        _, buffers, args, after, externals, site = instruction
        if step.is_collective:
            buffers = [buffers[at] for at in step.slots]
        op = self._held[op_id] = Op(op_id, step, buffers, args, externals, self._names[site])
        self.lookahead.allowance -= 1
        op.lacking += 1  # Until all of its dependencies are counted.
        self._tracker.enter(op)
        self.admission.reserve(op)
        if step.is_collective:
            self._ranks.admit(op)
        if failure := failure or self._doomed.get(op_id):
            self._end(op, None, failure)
        else:
            for other in list(self._held)[:-1] if step.drains else after:
                if other in self._held:
                    self._held[other].followers.append(op)
                    op.lacking += 1
                elif other in self._failed:
                    self._taint(op, self._failed[other])
            if step.run is None:
                step.waiting.append(op)
                op.lacking += 1
            for control in self._early.pop(op_id, ()):
                self._apply(op, *control)
            self._grant(op)
        self._unwind()
