"""Runs a worker's ranks in collectives, each as a coroutine that steps aside whenever it has to wait."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Block, Launch, Plan
from tensorrelay_workers.backends.staging import joined
from tensorrelay_workers.engine.op import Job, Op, Run, Step
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.memory.store import Store
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.region import SCRATCH
from tensorrelay_workers.protocol.signature import Signature
from tensorrelay_workers.runtime import direct, legs
from tensorrelay_workers.runtime.costs import cost_of
from tensorrelay_workers.runtime.mailbox import EAGER_SECONDS, Mailbox
from tensorrelay_workers.runtime.meeting import Meeting
from tensorrelay_workers.runtime.mover import Kernel, Mover
from tensorrelay_workers.runtime.paths import Paths
from tensorrelay_workers.runtime.patterns import ROUTED, schedule_of
from tensorrelay_workers.runtime.recording import Recording, Script
from tensorrelay_workers.runtime.replay import Replay
from tensorrelay_workers.runtime.routines import RoutinePeers
from tensorrelay_workers.runtime.schedule import Action, Peers, Routine, Schedule
from tensorrelay_workers.runtime.scheduler import Scheduler


@dataclass(slots=True)
class _Rank:
    op: Op
    coroutine: Iterator[Job | None] | None = None
    fresh: list[int] = field(default_factory=list)
    """The buffers that got their memory from it."""


class Prepared(NamedTuple):
    plan: Plan
    """Of all of an op's kernels."""
    runner: Callable[[Any], Run]
    """Takes what that plan gives when it is bound."""
    lower: Callable[[Mapping[KernelSource, Any]], legs.Legs] | None


@contextmanager
def _as_a_graph(op: Op) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError as error:
        nbytes = sum(op.step.sizes) + op.step.arena
        raise OutOfMemoryError(
            f"{error}. A captured graph needs all of its tensors at once: {nbytes:,} bytes on this worker. "
            "A plain loop needs only one op's"
        ) from None


class Ranks:
    def __init__(
        self,
        host: Host,
        store: Store,
        mailbox: Mailbox,
        paths: Paths,
        wake: Callable[[Op], None],
        stall: Callable[[int, Failure], None],
    ) -> None:
        """After `wake`, the engine calls `proceed` once the back end is free."""
        self.pinned: Op | None = None
        self._host = host
        self._paths = paths
        self._store = store
        self._backend = store.backend
        self._mailbox = mailbox
        self._wake = wake
        self._stall = stall
        self._ranks: dict[int, _Rank] = {}
        """By collective."""
        self._scheduler = Scheduler(host.now)
        self._midway: tuple[Sequence[Action], list[int]] | None = None

    def prepare(self, signature: Signature, step: Step, slow: float) -> Prepared:
        """A kernel that costs more than `slow` runs off the loop thread."""
        if signature.params["pattern"] == "replay":
            script = Script(self._backend, signature)
            step.arena = script.scratch
            named: Any = lambda programs: dict(zip(script.kernels, programs, strict=True))  # noqa: E731
            return Prepared(
                Plan(script.kernels, named),
                lambda programs: partial(self._replay, signature, script, programs),
                None,
            )
        # A meeting comes first, and shows that all have started. A routine meets for each exchange instead.
        is_direct = signature.params.get("direct", False) and signature.params["pattern"] not in ROUTED
        schedule = schedule_of(signature, agreed=is_direct)
        stages = direct.stages_of(schedule) if is_direct else None
        step.scratch = schedule.scratch
        are_slow = [cost_of(each, on_gpu=self._backend.asynchronous) > slow for each in schedule.kernels]
        together: Any = lambda *launches: [*map(Kernel, launches, are_slow)]  # noqa: E731
        plans = [self._backend.prepare(kernel) for kernel in schedule.kernels]
        is_simple = schedule.params["small"] and not (
            is_direct or any(are_slow) or step.metered or Routine in map(type, schedule.actions)
        )
        return Prepared(
            joined(plans, together),
            lambda kernels: partial(self._run, signature, schedule, stages, schedule.computes, kernels),
            partial(legs.of_rank, signature, schedule, plans) if is_simple else None,
        )

    def take_over(self, actions: Sequence[Action], fresh: list[int]) -> None:
        """The next rank to start has done all but these actions, and has given these buffers their memory."""
        self._midway = actions, fresh

    def admit(self, op: Op) -> None:
        self._ranks[op.collective] = _Rank(op)
        self._mailbox.open(op.collective)

    def proceed(self, op: Op) -> Job | None:
        rank = self._ranks[op.collective]
        # A slow stretch goes on even if the rank is broken off, which takes its pin away.
        self._store.using = op.buffers
        if rank.coroutine is None:
            assert op.step.run is not None
            self._store.pins[op.id] = op.buffers
            self._scheduler.ranks.add(op.collective)
            rank.coroutine = op.step.run(op.buffers, op.args, ())
        if (tracer := self._mailbox.tracer) is None:
            return next(rank.coroutine)
        job = tracer.span(op.id, op.step.kind, rank.coroutine.__next__)
        return job and partial(tracer.span, op.id, op.step.kind, job)

    def end(self, op: Op, *, failed: bool) -> list[int]:
        rank = self._ranks.pop(op.collective)
        rank.coroutine = None
        self._store.pins.pop(op.id, None)
        if self.pinned is op:
            self.pinned = None
        self._mailbox.close(op.collective)
        self._scheduler.replays.discard(op.collective)
        self._scheduler.ranks.discard(op.collective)
        return [-op.id, *rank.fresh] if failed else [-op.id]

    def wake(self, collective: int) -> None:
        if rank := self._ranks.get(collective):
            self._wake(rank.op)

    def introduce(self, worker: int, address: Any) -> list[Op]:
        """Gives the ranks that may have been waiting for it."""
        self._mailbox.introduce(worker, address)
        self._paths.forget(worker)
        return [rank.op for rank in self._ranks.values()]

    def _mover(self, op: Op, patience: Callable[[], float]) -> Mover:
        def peers(
            mover: Mover,
            routine: Routine,
            members: Sequence[int],
            blocks: Mapping[int, Block],
            kernels: Sequence[Kernel],
            tag: int,
        ) -> Peers:
            meeting = self._meeting(op, mover, members, 1 + tag) if routine.is_direct else None
            return RoutinePeers(mover, members, blocks, kernels, tag, self._paths, meeting)

        wake = partial(self.wake, op.collective)
        return Mover(self._host, self._backend, self._mailbox, op.collective, wake, patience, peers)

    def _meeting(self, op: Op, mover: Mover, members: Sequence[int], number: int = 0) -> Meeting:
        def pin(is_pinned: bool) -> None:
            if is_pinned or self.pinned is op:
                self.pinned = op if is_pinned else None

        return Meeting(self._host, self._mailbox, mover, members, pin, number)

    @contextmanager
    def _holding(self, signature: Signature, rank: _Rank, buffers: Sequence[int]) -> Iterator[list[Block]]:
        fresh = [buffer for buffer in buffers if buffer not in self._store]
        with self._store.holding(signature.operands, buffers) as blocks:
            yield blocks
        rank.fresh = fresh

    def _run(
        self,
        signature: Signature,
        schedule: Schedule,
        stages: Sequence[direct.Stage] | None,
        computes: bool,
        kernels: Sequence[Kernel],
        buffers: Sequence[int],
        args: Any,
        _: Any,
    ) -> Iterator[Job | None]:
        rank, stored = self._ranks[args[0]], self._store.blocks
        (actions, fresh), self._midway = self._midway or (schedule.actions, []), None
        with self._holding(signature, rank, buffers) as held:
            blocks = dict(enumerate(held))
            if schedule.scratch:
                blocks[SCRATCH] = stored[-args[0]] = stored.get(-args[0]) or self._backend.allocate(
                    schedule.scratch
                )
        rank.fresh += fresh
        # Once a large one is under way, each chunk follows the last at once.
        patience = 0 if schedule.params["small"] else EAGER_SECONDS
        mover = self._mover(rank.op, lambda: patience)
        if computes and self._mailbox.tracer is not None:
            kernels = [
                each._replace(launch=partial(self._timed, rank.op.site, each.launch)) for each in kernels
            ]
        path = None
        if stages is not None:
            meeting = self._meeting(rank.op, mover, schedule.members)
            if path := (yield from self._paths.convene(meeting)):
                yield from direct.run(meeting, path, stages, blocks, kernels, args[1:])
        if path is None:
            yield from mover.run(actions, schedule.members, blocks, kernels, 0, args[1:])
        self._store.launches += computes

    def _timed(self, site: str, launch: Launch, blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
        began = self._host.now()
        launch(blocks, scalars)
        if self._mailbox.tracer is not None:
            self._mailbox.tracer.computed(site, began, self._host.now())

    def _replay(
        self, signature: Signature, script: Script, programs: Any, buffers: Sequence[int], args: Any, _: Any
    ) -> Generator[Job | None, None, Plain]:
        store, rank, key = self._store, self._ranks[args[0]], buffers[-1]
        with _as_a_graph(rank.op), self._holding(signature, rank, buffers) as blocks:
            if key not in store.recordings or store.recordings[key].blocks != blocks:
                store.unrecord(key)
                store.recordings[key] = Recording(self._backend, script, programs, blocks)
        self._scheduler.replays.add(args[0])
        share = partial(self._scheduler.share, args[0])
        mover = self._mover(rank.op, lambda: share().patience)
        meeting = self._meeting(rank.op, mover, script.members)
        replay = Replay(
            self._host,
            store,
            self._mailbox,
            meeting,
            self._paths,
            share,
            script,
            store.recordings[key],
            rank.op,
        )
        # Once an iteration has run, what it wrote can be recovered.
        return Plain((yield from replay.run(rank.fresh.clear, partial(self._stall, args[0]))))
