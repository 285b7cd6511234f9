"""Runs a worker's parts in collectives, each as a coroutine that steps aside whenever it has to wait."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorrelay_workers.backends.base import Block, Launch, Plan
from tensorrelay_workers.backends.staging import joined
from tensorrelay_workers.engine.op import Job, Op, Run, Step
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.region import SCRATCH
from tensorrelay_workers.protocol.signature import Signature
from tensorrelay_workers.runtime.costs import cost_of
from tensorrelay_workers.runtime.mover import Kernel, Mover
from tensorrelay_workers.runtime.patterns import schedule_of
from tensorrelay_workers.runtime.post import EAGER_SECONDS, Post
from tensorrelay_workers.runtime.recording import Recording, Script
from tensorrelay_workers.runtime.replay import Replay
from tensorrelay_workers.runtime.rota import Rota
from tensorrelay_workers.runtime.schedule import Schedule
from tensorrelay_workers.runtime.store import Store


@dataclass(slots=True)
class _Part:
    op: Op
    coroutine: Iterator[Job | None] | None = None
    fresh: list[int] = field(default_factory=list)
    """The buffers that got their memory from it."""


class Parts:
    def __init__(
        self,
        host: Host,
        store: Store,
        post: Post,
        wake: Callable[[Op], None],
        stall: Callable[[int, Failure], None],
    ) -> None:
        """After `wake`, the engine calls `proceed` once the back end is free."""
        self._host = host
        self._store = store
        self._backend = store.backend
        self._post = post
        self._wake = wake
        self._stall = stall
        self._parts: dict[int, _Part] = {}
        """By collective."""
        self._rota = Rota(host.now)

    def prepare(self, signature: Signature, step: Step, slow: float) -> tuple[Plan, Callable[[Any], Run]]:
        """The plan of all its kernels, and what makes a `Run` of that plan once it is bound.

        A kernel that costs more than `slow` runs off the loop thread.
        """
        if signature.params["pattern"] == "replay":
            script = Script(self._backend, signature)
            named: Any = lambda programs: dict(zip(script.kernels, programs, strict=True))  # noqa: E731
            return Plan(script.kernels, named), lambda programs: partial(
                self._replay, signature, script, programs
            )
        schedule = schedule_of(signature)
        step.scratch = schedule.scratch
        are_slow = [cost_of(each, on_gpu=self._backend.asynchronous) > slow for each in schedule.kernels]
        together: Any = lambda *launches: [*map(Kernel, launches, are_slow)]  # noqa: E731
        plan = joined([self._backend.prepare(kernel) for kernel in schedule.kernels], together)
        return plan, lambda kernels: partial(self._run, signature, schedule, schedule.computes, kernels)

    def admit(self, op: Op) -> None:
        self._parts[op.collective] = _Part(op)
        self._post.open(op.collective)

    def proceed(self, op: Op) -> Job | None:
        part = self._parts[op.collective]
        if part.coroutine is None:
            assert op.step.run is not None
            part.coroutine = op.step.run(op.buffers, op.args, ())
        if (tracer := self._post.tracer) is None:
            return next(part.coroutine)
        job = tracer.span(op.id, op.step.kind, part.coroutine.__next__)
        return job and partial(tracer.span, op.id, op.step.kind, job)

    def end(self, op: Op, *, failed: bool) -> list[int]:
        part = self._parts.pop(op.collective)
        part.coroutine = None
        self._post.close(op.collective)
        self._rota.replays.discard(op.collective)
        return [-op.id, *part.fresh] if failed else [-op.id]

    def wake(self, collective: int) -> None:
        if part := self._parts.get(collective):
            self._wake(part.op)

    def introduce(self, worker: int, address: Any) -> list[Op]:
        """Gives the parts that may have been waiting for it."""
        self._post.introduce(worker, address)
        return [part.op for part in self._parts.values()]

    def _mover(self, collective: int, patience: Callable[[], float]) -> Mover:
        wake = partial(self.wake, collective)
        return Mover(self._host, self._backend, self._post, collective, wake, patience)

    @contextmanager
    def _holding(self, signature: Signature, part: _Part) -> Iterator[list[Block]]:
        fresh = [buffer for buffer in part.op.buffers if buffer not in self._store.blocks]
        with self._store.holding(signature.operands, part.op.buffers) as blocks:
            yield blocks
        part.fresh = fresh

    def _run(
        self,
        signature: Signature,
        schedule: Schedule,
        computes: bool,
        kernels: Sequence[Kernel],
        _: Any,
        args: Any,
        __: Any,
    ) -> Iterator[Job | None]:
        part = self._parts[args[0]]
        with self._holding(signature, part) as held:
            blocks = dict(enumerate(held))
            if schedule.scratch:
                blocks[SCRATCH] = self._store.blocks[-part.op.id] = self._backend.allocate(schedule.scratch)
        # Once a large one is under way, each chunk follows the last at once.
        patience = 0 if schedule.params["small"] else EAGER_SECONDS
        mover = self._mover(args[0], lambda: patience)
        if computes and self._post.tracer is not None:
            kernels = [
                each._replace(launch=partial(self._timed, part.op.site, each.launch)) for each in kernels
            ]
        yield from mover.run(schedule.actions, schedule.members, blocks, kernels, 0, args[1:])
        self._store.launches += computes

    def _timed(self, site: str, launch: Launch, blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
        began = self._host.now()
        launch(blocks, scalars)
        if self._post.tracer is not None:
            self._post.tracer.computed(site, began, self._host.now())

    def _replay(
        self, signature: Signature, script: Script, programs: Any, buffers: Sequence[int], args: Any, _: Any
    ) -> Generator[Job | None, None, Plain]:
        store, part, key = self._store, self._parts[args[0]], buffers[-1]
        with self._holding(signature, part) as blocks:
            if key not in store.recordings or store.recordings[key].blocks != blocks:
                store.unrecord(key)
                store.recordings[key] = Recording(self._backend, script, programs, blocks)
        self._rota.replays.add(args[0])
        share = partial(self._rota.share, args[0])
        mover = self._mover(args[0], lambda: share().patience)
        replay = Replay(self._host, store, self._post, mover, share, script, store.recordings[key], part.op)
        # Once a turn has run, what it wrote can be recovered.
        return Plain((yield from replay.run(part.fresh.clear, partial(self._stall, args[0]))))
