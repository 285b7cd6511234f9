"""The life of a tracked op: what it lacks comes, it runs, and it ends."""

import heapq
from collections import deque
from functools import partial
from typing import Any

from tensorrelay_workers.engine.admission import CrowdedError, MemoryAdmission
from tensorrelay_workers.engine.lookahead import Lookahead
from tensorrelay_workers.engine.op import Job, Op, Run, Step
from tensorrelay_workers.engine.outcomes import Outcomes
from tensorrelay_workers.engine.roles import Actions, Ranks
from tensorrelay_workers.engine.tracker import DependencyTracker
from tensorrelay_workers.protocol.failure import Failure, earliest
from tensorrelay_workers.protocol.messages import Control
from tensorrelay_workers.protocol.payload import Stored


class Held:
    def __init__(self, actions: Actions, ranks: Ranks) -> None:
        self.outcomes = Outcomes()
        self.running: Op | None = None
        self.current = 0
        """The id of the op that it has last set going."""
        self._actions = actions
        self._ranks = ranks
        self._under_way: dict[int, bool] = {}
        """Ranks that have started, and whether each has been woken since it last went on."""
        self._tracker = DependencyTracker(self._grant, self._taint, self._let_go)
        self._held: dict[int, Op] = {}
        self.admission = MemoryAdmission(self._held, actions)
        self._ready: list[int] = []
        self._failed: dict[int, Failure] = {}
        """Failed ops that a later instruction may still follow."""
        self._doomed: dict[int, Failure] = {}
        """Ops reported as failed before they were admitted."""
        self._aborting: deque[tuple[Op, Failure]] = deque()
        self._wanted: set[int] = set()
        self._garbage: list[int] = []
        self.lookahead = Lookahead()

    def loaded(self, step: Step, error: BaseException | None) -> None:
        waiting, step.waiting = step.waiting, []
        for op in waiting:
            if op.id in self._held:
                if error is not None:
                    self._taint(op, self._actions.explain(error, op.id, op.site))
                self._grant(op)

    def screened(self, op: Op, error: BaseException | None) -> None:
        op.screening, op.screened = False, True
        self.lookahead.ended(op.id)
        if op.id in self._held:
            if error is not None:
                self._taint(op, self._actions.explain(error, op.id, op.site))
            self._grant(op)

    def wake(self, op: Op) -> None:
        """What a rank waits for may have come."""
        # Once only: a spare wake would undo each step aside, and a slow replay would starve all other ops.
        if self._under_way.get(op.id) is False:
            self._under_way[op.id] = True
            heapq.heappush(self._ready, op.id)

    def _apply(self, op: Op, kind: int, external: int, value: Any) -> None:
        if kind == Control.WANT:
            self._wanted.add(op.id)
        elif kind == Control.ABORT:
            self._aborting.append((op, value))
        elif kind == Control.BREAK:
            op.started = False
            self._aborting.append((op, value))
        elif kind == Control.POLL:
            op.polled = True
            if op.started:
                self.outcomes.stalled.append((op.collective, None))
        elif external in op.unresolved:
            if isinstance(value, Stored):
                self._actions.fetch(op, external, value)
                return
            op.unresolved.remove(external)
            if isinstance(value, Failure):
                self._taint(op, value)
            else:
                op.values[external] = value
            self._grant(op)

    def _grant(self, op: Op) -> None:
        op.lacking -= 1
        if op.lacking == 0 or (op.lacking == 1 and op.step.metered and 0 in op.unresolved):
            heapq.heappush(self._ready, op.id)

    def _taint(self, op: Op, failure: Failure) -> None:
        op.failure = earliest(op.failure, failure)
        if failure.urgent:
            self._aborting.append((op, failure))

    def _unwind(self) -> None:
        # A queue rather than recursion: a cancelled op may have a million dependents in a chain.
        while self._aborting:
            op, failure = self._aborting.popleft()
            if op.started:
                op.cancellation = op.cancellation or failure
            elif op.id in self._held:
                self._end(op, None, failure)

    def _run(self, op: Op) -> float:
        self.current = op.id
        if op.started:
            return self._proceed(op)
        # Memory comes before credit: an op that holds credit may wait for nothing else.
        if not (op.failure or op.asked) and self.admission.must_wait(
            op, frees_pending=self._tracker.orphans > 0
        ):
            self.admission.park(op)
            return 1
        if op.step.is_collective or op.step.metered:
            self.admission.pin(op)
        if op.lacking:
            if not op.asked:
                op.asked = True
                self.outcomes.asking.append(op.id)
            return 1
        if op.step.screen is not None and not (op.screened or op.failure):
            self._screen(op, op.step.screen)
            return op.step.cost
        op.started = True
        if op.step.is_collective:
            if op.step.legs is not None:
                self.lookahead.started(op.id)
            if op.failure or op.polled:
                self.outcomes.stalled.append((op.collective, op.failure))
            return self._proceed(op)
        result, failure = None, op.failure
        if failure is None:
            assert op.step.run is not None
            if op.step.slow:
                self._start(op, partial(op.step.run, op.buffers, op.args, op.values))
                return 1
            try:
                result = op.step.run(op.buffers, op.args, op.values)
            except Exception as error:
                if self._try_later(op, error):
                    return op.step.cost
                failure = self._actions.explain(error, op.id, op.site)
        self._end(op, result, failure)
        self._unwind()
        return op.step.cost

    def _try_later(self, op: Op, error: BaseException | None) -> bool:
        """Parks an op that other ops' pins have left no room. One that holds credit may not wait."""
        if not isinstance(error, CrowdedError) or op.step.metered or not self.admission.crowd_out(op):
            return False
        op.started = False
        self.admission.park(op)
        if op.cancellation is not None:
            self._aborting.append((op, op.cancellation))
            self._unwind()
        return True

    def _screen(self, op: Op, screen: Run) -> None:
        """The op keeps its place at its buffers, so only what depends on it waits for the verdict."""
        op.screening = True
        op.lacking += 1
        try:
            self._actions.watch(op, screen(op.buffers, op.args, op.values))
        except Exception as error:
            self.screened(op, error)

    def _proceed(self, op: Op) -> float:
        self._under_way[op.id] = False
        try:
            if op.failure is None and (job := self._ranks.proceed(op)) is not None:
                self._start(op, job)
        except StopIteration as complete:
            self._end(op, complete.value, None)
            self._unwind()
        except Exception as error:
            self._stall(op, self._actions.explain(error, op.id, op.site))
        return op.step.cost

    def _start(self, op: Op, job: Job) -> None:
        self.running = op
        self._actions.start(op, job)

    def _stall(self, op: Op, failure: Failure) -> None:
        """A rank that cannot go on only says so. The driver breaks all ranks with one failure."""
        op.failure = failure
        self.outcomes.stalled.append((op.collective, failure))

    def _end(self, op: Op, result: Any, failure: Failure | None) -> None:
        del self._held[op.id]
        if op.step.is_collective:
            self._under_way.pop(op.id, None)
            self._garbage += self._ranks.end(op, failed=failure is not None)
            self.lookahead.ended(op.id)
        if failure is not None:
            self._failed[op.id] = failure
            if self._doomed.pop(op.id, None) is None:
                self.outcomes.failed.append((op.id, failure))
            self._wanted.discard(op.id)
        else:
            self._announce(op.id, result)
        self.admission.release(op)
        self._tracker.leave(op, failure)
        for follower in op.followers:
            if follower.id in self._held:
                if failure is not None and not follower.step.drains:
                    self._taint(follower, failure)
                self._grant(follower)
        # An op that it followed, or a compile, may point at it for a long while yet.
        op.args, op.values, op.followers = None, [], []

    def _announce(self, op_id: int, result: Any) -> None:
        if result is None:
            self.outcomes.done.append(op_id)
        else:
            self.outcomes.results.append((op_id, result))
        if op_id in self._wanted:
            self._wanted.remove(op_id)
            self.outcomes.wanted = True

    def _let_go(self, buffer: int) -> None:
        # Not at once: a slow op may have the back end just now.
        self._garbage.append(buffer)
