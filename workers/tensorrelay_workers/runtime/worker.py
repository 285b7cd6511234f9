"""Joins the engine to a back end, and carries out its actions."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensorrelay_workers.backends import index_check
from tensorrelay_workers.backends.base import DeviceLostError
from tensorrelay_workers.engine.admission import CrowdedError
from tensorrelay_workers.engine.engine import Engine
from tensorrelay_workers.engine.op import Job, Op, Run, Step
from tensorrelay_workers.engine.outcomes import Outcomes
from tensorrelay_workers.engine.session import Reply
from tensorrelay_workers.loading.loader import Loader
from tensorrelay_workers.memory.store import Store, shifting
from tensorrelay_workers.protocol.collective import Channels
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.messages import Control, Encoded
from tensorrelay_workers.protocol.payload import Holds, Plain, Stored, ship
from tensorrelay_workers.protocol.questions import Question
from tensorrelay_workers.protocol.signature import Signature
from tensorrelay_workers.runtime import legs, ops, screening, signals
from tensorrelay_workers.runtime.costs import cost_of
from tensorrelay_workers.runtime.mailbox import Mailbox
from tensorrelay_workers.runtime.paths import Paths, Seat
from tensorrelay_workers.runtime.player import Player
from tensorrelay_workers.runtime.ranks import Prepared, Ranks
from tensorrelay_workers.runtime.reporter import Reporter
from tensorrelay_workers.runtime.tracer import Tracer

SLOW = 20_000
"""Microseconds, by a step's guess, past which it runs off the loop thread."""
PATIENCE = 10.0
"""Seconds for which an op waits for memory while no earlier op ends, before it does without a margin."""
SLOWEST_DISK = 50e6
"""Bytes a second. The wait grows with what is spilled, since a peer may be fetching as much."""
TICK_SECONDS = 0.005
IDLE_SECONDS = 0.5
"""After this long with nothing to do, or at most twice that, freed memory goes back to the device."""
MAX_STEPS = 4096
"""Each takes about 7 KB."""
MAX_STEP_BYTES = 16 << 20


class Worker:
    """Lives on its host's loop thread. An exception out of any callback is the worker's death."""

    def __init__(
        self,
        host: Host,
        channels: Channels,
        store: Store,
        loader: Loader,
        index: int,
        lost: Failure,
        seat: Seat,
    ) -> None:
        """`lost` is what peers report when this worker takes a payload with it."""
        self.steps: dict[bytes, Step] = {}
        self._step_bytes = 0
        self.store, backend = store, store.backend
        self.can_spill = store.spiller.is_enabled
        self.mailbox = Mailbox(
            host, channels, index, lost.origin, lambda each: self.ranks.wake(each), self._feed, self._stall
        )
        self._paths = Paths(backend, seat)
        self.ranks: Ranks = Ranks(host, self.store, self.mailbox, self._paths, self._wake, self._stall)
        self._player = Player(host, self.store, self.mailbox, self.ranks, loader)
        self.engine = Engine(self, self.ranks, self._player)
        store.spiller.upcoming, store.spiller.timer = self.engine.upcoming, self._moving
        self._host = host
        self._backend = backend
        self._loader = loader
        self._index = index
        self._ops = ops.Ops(self.store, partial(ship, put=host.put, lost=lost), self._counters)
        self._news = Outcomes() if backend.asynchronous else self.engine.outcomes
        """Outcomes that the device has caught up with."""
        self.reporter = Reporter(host, self.engine, self._news)
        self._starting: tuple[Op, Job] | None = None
        self._scheduled = False
        self._timing = False
        self._ticking = False
        self._watching_idleness = False
        self._advances = 0

    def exchange(self, message: Encoded, reply: Reply) -> None:
        batch = self.reporter.receive(message, reply)
        for control in batch.controls:
            if control[0] == Control.PEER:
                for op in self.ranks.introduce(*control[2:]):
                    self.engine.wake(op)
            elif control[0] == Control.ASK:
                self._answer(*control[1:3])
            else:
                self.engine.control(*control)
        self.engine.submit(zip(batch.op_ids, batch.instructions, strict=True))
        self._advance()

    def capacity(self) -> int | None:
        """What one op's tensors may take, if others can be spilled to make room."""
        return int(self._backend.used + self._backend.available(sys.maxsize)) if self.can_spill else None

    def figures(self) -> dict[str, Any]:
        """For `tensorrelay status`. Any thread may ask."""
        queued, held, running = self.engine.backlog()
        backlog = {"worker_queued_ops": queued, "held_ops": held, "running": running and running.site}
        return self._ops.counts() | backlog | {"gpu_paths": self._paths.describe()}

    def _counters(self) -> dict[str, int]:
        return self._loader.counters() | {"sent_bytes": self.mailbox.sent_bytes}

    def prepare(self, packed: bytes) -> Step:
        signature = Signature.unpack(packed)
        on_gpu = self._backend.asynchronous
        is_screened = on_gpu and index_check.is_needed(signature)
        cost = cost_of(index_check.trusting(signature) if is_screened else signature, on_gpu=on_gpu)
        if len(self.steps) >= MAX_STEPS or self._step_bytes > MAX_STEP_BYTES:
            self.steps.clear()
            self._step_bytes = 0
        self._step_bytes += len(packed)
        step = self.steps[packed] = Step(signature, min(cost, SLOW), slow=cost > SLOW)
        if signature.kind == "signal":
            self._provide(step, signals.sender(self._host, self._backend, self.mailbox))
            return step
        if signature.kind == "export":
            self._provide(step, self._ops.exporter(signature))
            return step
        if signature.kind in self._ops.builtin:
            self._provide(step, partial(self._ops.builtin[signature.kind], signature))
            return step

        began = self._host.now()

        def bind(programs: Sequence[Any]) -> None:
            run = runner(plan.bind(programs))
            self._provide(step, partial(self._timed, step, run) if step.is_opaque else run)
            step.lower = lower and partial(lower, dict(zip(plan.kernels, programs, strict=True)))

        def loaded(programs: Any, error: BaseException | None) -> None:
            if self.mailbox.tracer is not None:
                self.mailbox.tracer.beside("load", signature.kind, began)
            if error is None:
                bind(programs)
            else:
                self.steps.pop(packed, None)  # The next op tries afresh.
            self.engine.loaded(step, error)
            self._advance()

        try:
            plan, runner, lower = (
                self.ranks.prepare(signature, step, SLOW)
                if step.is_collective
                else screening.prepare(self.store, self._ops, signature, step)
                if is_screened
                else self._kernel(signature)
            )
            if (programs := self._loader.programs(plan.kernels)) is None:
                self._loader.load(plan.kernels, loaded)
            else:
                bind(programs)
        except Exception as error:
            self._host.post(partial(loaded, None, error))
        return step

    def _kernel(self, signature: Signature) -> Prepared:
        plan = self._backend.prepare(signature)
        return Prepared(
            plan, partial(self._ops.launcher, signature), partial(legs.of_kernel, signature, plan)
        )

    def _timed(self, step: Step, run: Run, *operands: Any) -> None:
        began = self._host.now()
        run(*operands)
        step.cost = min((self._host.now() - began) * 1e6 + 3, SLOW)
        step.note_time(is_brief=step.cost < SLOW)

    def _provide(self, step: Step, run: Run) -> None:
        """A trace wraps each step, and so costs an op nothing while it is off. `Ranks` times its own."""
        tracer, engine = self.mailbox.tracer, self.engine
        step.plain = run
        if step.windows.shifts:
            run = shifting(step.windows, run)
        if tracer is None or step.is_collective:
            step.provide(run)
        else:
            step.provide(lambda *operands: tracer.span(engine.current, step.kind, run, *operands))

    def _answer(self, number: int, question: int) -> None:
        def tell(answer: Any, error: BaseException | None = None) -> None:
            if error is not None:
                raise error
            self._news.results.append((number, Plain(answer)))
            self.reporter.report()

        if question == Question.WAITS:
            tell(self.engine.waits())
        elif question == Question.START_TRACE:
            self._trace(fresh := Tracer(self._host.now, self._backend))
            if (running := self.engine.running) is not None:
                fresh.open(running.id, running.step.kind)
        elif (tracer := self.mailbox.tracer) is None:
            tell(None)
        else:
            self._trace(None)
            self._host.background("fence", tracer.end(), tell)

    def _trace(self, tracer: Tracer | None) -> None:
        self.mailbox.tracer = tracer
        self._loader.compiled = None if tracer is None else partial(tracer.beside, "compile")
        for step in self.steps.values():
            if step.plain is not None:
                self._provide(step, step.plain)

    @contextmanager
    def _moving(self, direction: str, nbytes: int) -> Iterator[None]:
        began = self._host.now()
        yield
        if (tracer := self.mailbox.tracer) is not None:
            tracer.moved(direction, nbytes, began)

    def start(self, op: Op, job: Job) -> None:
        # It gets the back end only after the ops before it have been fenced.
        self._starting = op, job

    def _hand_over(self, op: Op, job: Job) -> None:
        def finished(result: Any, error: BaseException | None) -> None:
            if self.mailbox.tracer is not None:  # One that began meanwhile has not wrapped the job.
                self.mailbox.tracer.close()
            self.engine.finished(op, result, error)
            if error is not None:  # Arrays in its frames would keep their tensors from being spilled.
                traceback.clear_frames(error.__traceback__)
            self._advance()

        self._host.background("op", job, finished)

    def watch(self, op: Op, verdict: Job) -> None:
        def judged(_: Any, error: BaseException | None) -> None:
            self.engine.screened(op, error)
            self._advance()

        self._host.background("fence", verdict, judged)

    def fetch(self, op: Op, external: int, stored: Stored) -> None:
        op_id, site = op.id, self._where(op.site)

        def fetched(value: Any, error: BaseException | None) -> None:
            if error is not None:
                value = stored.lost or Failure.of(error, op_id, site, foreign=True)
            elif stored.holds is not Holds.SERIALIZED:
                value = Plain(value) if stored.holds is Holds.VALUE else None
            self.engine.control(Control.RESOLVE, op_id, external, value)
            self._advance()

        self._host.fetch(stored.ref, fetched)

    def free(self, buffer: int) -> None:
        self.store.free(buffer)

    def resident(self, buffer: int) -> bool:
        return self.store.is_resident(buffer)

    def has_spilled(self) -> bool:
        return bool(self.store.copies)

    def memory(self, wanted: int) -> tuple[int, float]:
        return self._backend.used, self._backend.available(wanted)

    def explain(self, error: BaseException, op_id: int, site: str) -> Failure:
        if isinstance(error, DeviceLostError):
            raise error
        self._backend.check()
        if isinstance(error, CrowdedError):  # The user gets the public class.
            error = OutOfMemoryError(*error.args)
        return Failure.of(error, op_id, self._where(site))

    def _wake(self, op: Op) -> None:
        self.engine.wake(op)
        self._advance()

    def _feed(self, op_id: int, external: int, value: Any) -> None:
        self.engine.feed(op_id, external, value)
        self._advance()

    def _stall(self, collective: int, failure: Failure) -> None:
        self._news.stalled.append((collective, failure))
        self.reporter.report()

    def _where(self, site: str) -> str:
        return f"{site}, on worker {self._index}"

    def _advance(self) -> None:
        engine = self.engine
        engine.work()
        if self._backend.asynchronous and (engine.outcomes or engine.outcomes.wanted):
            outcomes, engine.outcomes = engine.outcomes, Outcomes()
            self._behind_fence(outcomes)
        if self._starting is not None:
            starting, self._starting = self._starting, None
            self._hand_over(*starting)
        self.reporter.report()
        if engine.runnable and not self._scheduled:
            self._scheduled = True
            self._host.post(self._resume)
        if engine.admission.parked and not self._timing:
            self._timing = True
            spilled = sum(copy.nbytes for copy in self.store.copies.copy().values())
            self._host.later(
                PATIENCE + spilled / SLOWEST_DISK, partial(self._check_parked, engine.admission.progress)
            )
        if engine.lookahead.is_pausing and not self._ticking:
            self._ticking = True
            self._host.later(TICK_SECONDS * self._player.pace, self._tick)
        self._advances += 1
        if not self._watching_idleness and self._backend.may_hold_idle_memory:
            self._watching_idleness = True
            self._host.later(IDLE_SECONDS, partial(self._check_idle, self._advances))

    def _check_idle(self, advances: int) -> None:
        def done(_: Any, error: BaseException | None) -> None:
            if error is not None:
                raise error

        if advances != self._advances:
            self._host.later(IDLE_SECONDS, partial(self._check_idle, self._advances))
            return
        self._watching_idleness = False
        if self.engine.running is None:  # Otherwise the end of that op starts the watch again.
            self._host.background("fence", self._backend.give_back(), done)

    def _tick(self) -> None:
        self._ticking = False
        self.engine.lookahead.tick()
        self._advance()

    def _check_parked(self, progress: int) -> None:
        self._timing = False
        admission, running = self.engine.admission, self.engine.running
        if (
            admission.parked
            and admission.progress == progress
            and not (running and admission.is_awaited(running))
        ):
            admission.lose_patience()
            self._news.starved += admission.parked[:1] if self.can_spill else []
        self._advance()

    def _resume(self) -> None:
        self._scheduled = False
        self._advance()

    def _behind_fence(self, outcomes: Outcomes) -> None:
        # Failures and requests need no device, and the back end may be in a slow op's hands.
        self._news.failed += outcomes.failed
        self._news.asking += outcomes.asking
        self._news.stalled += outcomes.stalled
        outcomes.failed, outcomes.asking, outcomes.stalled = [], [], []
        if not outcomes:
            self._news.wanted |= outcomes.wanted
            return

        def passed(_: Any, error: BaseException | None) -> None:
            if error is not None:
                raise error
            self._news.absorb(outcomes)
            self.reporter.report()

        self._host.background("fence", partial(self._finish, self._backend.fence(), outcomes), passed)

    def _finish(self, wait: Callable[[], None], outcomes: Outcomes) -> None:
        wait()
        results, outcomes.results = outcomes.results, []
        for op_id, result in results:
            try:
                outcomes.results.append(
                    (op_id, result.finish() if type(result) is ops.Unfinished else result)
                )
            except Exception as error:
                outcomes.failed.append((op_id, Failure.of(error, op_id, self._where("a download"))))
