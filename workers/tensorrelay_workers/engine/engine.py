"""Runs one worker's instructions in program order, letting those pass that depend on nothing held."""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from tensorrelay_workers.engine.held import Held
from tensorrelay_workers.engine.op import Op, Step
from tensorrelay_workers.engine.roles import Actions, Ranks
from tensorrelay_workers.engine.waits import lacks
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Control, Instruction, Note
from tensorrelay_workers.protocol.questions import Waits

SLICE = 5_000
"""Microseconds of work, by the steps' guesses, between two looks at the outside."""
_NO_VALUES: Sequence[Any] = ()
_SENT = Note.SENT.value


class Engine(Held):
    def __init__(self, actions: Actions, ranks: Ranks) -> None:
        super().__init__(actions, ranks)
        self.admitted = 0
        self.fed = False
        """Whether messages have been resolving its ops' dependencies of late."""
        self._queue: deque[tuple[int, Any]] = deque()
        self._names: dict[int, Any] = {}
        self._last = 0
        """The latest op admitted."""
        self._early: dict[int, list[tuple[int, int, Any]]] = {}
        """Controls that overtook their op."""
        self._untracked: Instruction | None = None
        """That of the running op, if it is not tracked."""

    @property
    def runnable(self) -> bool:
        return self.running is None and bool(self._ready or self._queue or self._garbage)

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
        return sum(op_id != 0 for op_id, _ in self._queue.copy()), waiting, next(iter(started), None)

    def submit(self, instructions: Iterable[tuple[int, Instruction | int]]) -> None:
        self._queue.extend(instructions)

    def control(self, kind: int, op_id: int, external: int, value: Any) -> None:
        if op_id in self._held:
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
        self._lookahead.came()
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
            self._end(op, result, failure)
            self._unwind()
        elif failure is None:
            self.wake(op)
        elif op.id in self._held:
            self._stall(op, failure)

    def work(self) -> None:
        """Does one slice of what can be done now."""
        budget: float = SLICE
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
            if not self._ready:
                awaited = self._lookahead.awaited() if self._lookahead.receives else None
                if awaited and self._lookahead.should_wait(self.admitted, len(self._queue)):
                    resolutions, spent = self._actions.await_message(awaited.args)
                    budget -= spent
                    self._hear(resolutions)
                else:
                    budget = self._stream(budget)
            elif op := self._held.get(heapq.heappop(self._ready)):
                budget -= self._run(op)

    def _hear(self, resolutions: Sequence[tuple[int, int, Any]]) -> None:
        """Takes what a wait for a message has brought."""
        for resolution in resolutions:
            self.feed(*resolution)
        if not resolutions:
            self._lookahead.missed(self.admitted)

    def _stream(self, budget: float) -> float:
        """Runs instructions straight off the queue, until one has to be tracked."""
        queue, steps, done = self._queue, self._actions.steps, self.outcomes.done
        names, tracked = self._names, self._tracker.queues
        early, doomed, held, resident = self._early, self._doomed, self._held, self._actions.resident
        while queue and budget > 0:
            op_id, instruction = queue.popleft()
            if type(instruction) is int:
                instruction = names[instruction]
            form, buffers, args, after, externals, site = instruction
            self.admitted += 1
            if not op_id:
                if form == _SENT:
                    self._sent(buffers[0])
                    continue
                self._note(form, buffers, args)
                return budget - 1
            self._last = self.current = op_id
            signature = names[form]
            step = steps.get(signature) or self._actions.prepare(signature)
            budget -= step.cost
            run, values = step.quick, _NO_VALUES
            if (run is None or externals) and not (held or tracked or doomed or after):
                if step.messaged and externals == 1 and run is not None:
                    if op_id not in early and self._lookahead.should_wait(self.admitted, len(queue)):
                        self._send_ahead(buffers[0])
                        resolutions, spent = self._actions.await_message(args)
                        budget -= spent
                        if (
                            len(resolutions) == 1
                            and resolutions[0][0] == op_id
                            and type(resolutions[0][2]) is bytes
                        ):
                            values, externals, self.current = (resolutions[0][2],), 0, op_id
                            self.fed = True
                            self._lookahead.came()
                        else:
                            queue.appendleft((op_id, instruction))
                            self.admitted, self._last = self.admitted - 1, op_id - 1
                            self._hear(resolutions)
                            continue
                    elif len(message := early.get(op_id, [])) == 1 and type(message[0][2]) is bytes:
                        values, externals = (early.pop(op_id)[0][2],), 0
                elif (
                    step.slow
                    and step.run is not None
                    and not (externals or step.is_collective or op_id in early)
                ):
                    # Nothing is admitted while it runs, so nothing can need its buffers.
                    self._untracked = instruction
                    op = Op(op_id, step, buffers, args, 0, names[site])
                    self._start(op, partial(step.run, buffers, args, ()))
                    return budget
            if (
                run is None
                or externals
                or (tracked and not tracked.keys().isdisjoint(buffers))
                or (held and (step.drains or not all(map(resident, buffers))))
                or (early and op_id in early)
                or (doomed and op_id in doomed)
                or (after and any(other in held or other in self._failed for other in after))
            ):
                self._admit(op_id, instruction, step)
                return budget
            try:
                result = run(buffers, args, values)
            except Exception as error:
                self._admit(op_id, instruction, step, self._actions.explain(error, op_id, names[site]))
                return budget
            if result is None:
                done.append(op_id)
            else:
                self.outcomes.results.append((op_id, result))
        return budget

    def _send_ahead(self, received: int) -> None:
        """With nothing held, runs the send after a receive that must wait, so that opposite copies cross."""
        op_id, instruction = self._queue[0]
        if op_id and type(instruction) is not int and op_id not in self._early:
            form, buffers, args, after, externals, _ = instruction
            step = self._actions.steps.get(self._names[form])
            if (
                step
                and step.sends
                and step.run
                and buffers
                and not (after or externals or received in buffers)
            ):
                self.current = op_id
                try:
                    step.run(buffers, args, ())
                except Exception:
                    return  # It fails again in its place.
                self._queue[0] = 0, (_SENT, (op_id,), None, (), 0, 0)

    def _sent(self, op_id: int) -> None:
        self._last = op_id
        self._early.pop(op_id, None)
        if self._doomed.pop(op_id, None) is None:
            self.outcomes.done.append(op_id)

    def _note(self, kind: int, ids: Sequence[int], value: Any) -> None:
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
        op.lacking += 1  # Until all of its dependencies are counted.
        self._tracker.enter(op)
        self.admission.reserve(op)
        if step.is_collective:
            self._ranks.admit(op)
        elif step.messaged:
            self._lookahead.receives[op.id] = op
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
