"""A worker's share of a captured graph: planned once for its signature, and recorded once for its memory."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Backend, Block, Bound, CommandBuffer, Plan, noting
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.region import SCRATCH, Region
from tensorrelay_workers.protocol.replay import Express, Hop, Recorded, Stretch
from tensorrelay_workers.protocol.signature import Signature
from tensorrelay_workers.runtime import direct
from tensorrelay_workers.runtime.costs import cost_of
from tensorrelay_workers.runtime.legs import by_message
from tensorrelay_workers.runtime.mover import Kernel
from tensorrelay_workers.runtime.on_device import OnDevice
from tensorrelay_workers.runtime.patterns import schedule_of
from tensorrelay_workers.runtime.schedule import (
    Action,
    Compute,
    Land,
    Pack,
    Receive,
    Routine,
    Schedule,
    Send,
)

_BYTES_A_MESSAGE = 1024
"""What a message takes up beside its data, while it waits at its receiver."""
_PASSED = 64
"""The most receives that a send moves ahead of, which keeps planning linear."""


class _Kernel(NamedTuple):
    plan: Plan
    cost: float
    slots: Sequence[int]
    scalars: Sequence[Any]
    site: str


class _Passage(NamedTuple):
    """Actions of one collective, with no kernel among them."""

    actions: list[Action]
    members: Sequence[int]
    slots: Sequence[int]
    number: int
    single: bool
    """Whether they pack and send one message, or receive and land one."""
    whole: bool
    """Whether they share no item with others."""
    plans: Sequence[Plan]
    """Those of the kernels that a routine among them may launch."""

    def only(self, *kinds: type) -> bool:
        return self.whole and all(isinstance(action, kinds) for action in self.actions)

    def regions(self) -> list[Region]:
        touched = (action.region for action in self.actions if isinstance(action, Pack | Land))
        return [Region(self.slots[slot], layout) for slot, layout in touched]

    def hop(self, blocks: Sequence[Block]) -> Hop | None:
        regions = self.regions()
        if not (self.single and all(layout.is_contiguous for _, layout in regions)):
            return None
        items = [action.item for action in self.actions if isinstance(action, Pack | Land)]
        spans = [
            (item, layout.nbytes, blocks[slot].address + layout.byte_offset)
            for item, (slot, layout) in zip(items, regions, strict=True)
        ]
        (message,) = (action for action in self.actions if isinstance(action, Send | Receive))
        return Hop(isinstance(message, Send), self.members[message.peer], self.number, message.step, spans)


def _between_kernels(actions: Sequence[Action]) -> Iterator[Compute | list[Action]]:
    for computes, group in itertools.groupby(actions, lambda action: isinstance(action, Compute)):
        run: list[Any] = list(group)
        yield from run if computes else [run]


class Script:
    """One iteration, as runs of kernels with traffic between them."""

    def __init__(self, backend: Backend, signature: Signature) -> None:
        params = signature.params
        self.members: Sequence[int] = params["members"]
        self.rank: int = params["rank"]
        self.collectives: int = params["collectives"]
        self.stages: list[list[_Kernel] | _Passage] = []
        self.launches = 0
        self.scratch = 0
        """Bytes for the collectives, which alternate at them."""
        self.sent = 0
        """About how many bytes leave in an iteration."""
        self.is_direct: bool = params["direct"]
        self.on_device: list[_Kernel | direct.Group | None] = []
        """If it is direct: the same iteration, with transfers in place of the traffic."""
        self._backend = backend
        self._plans: dict[bytes, tuple[Plan, float]] = {}

        forms = [Signature.unpack(form) for form in params["forms"]]
        schedules = {
            at: schedule_of(form, agreed=True) for at, form in enumerate(forms) if form.is_collective
        }
        lowered = {at: schedule_of(forms[at], agreed=True) for at in schedules if self.is_direct}
        stages = {at: direct.stages_of(schedule) for at, schedule in lowered.items()}
        for form, site, slots, args in map(Recorded._make, params["ops"]):
            if form in schedules:
                self._add_rank(schedules[form], slots, args, params["sites"][site])
                if self.is_direct:
                    self._add_stages(lowered[form], stages[form], slots, args[1:], params["sites"][site])
            else:
                self.launches += 1
                kernel = self._add_kernel(params["forms"][form], slots, args, params["sites"][site])
                self.on_device += [kernel] * self.is_direct
        wanted = (kernel for plan, _ in self._plans.values() for kernel in plan.kernels)
        self.kernels = tuple(dict.fromkeys((*backend.recorder().kernels, *wanted)))

    def _plan(self, form: bytes, site: str) -> tuple[Plan, float]:
        if form not in self._plans:
            signature, backend = Signature.unpack(form), self._backend
            with noting(site):
                plan = backend.prepare(signature)
            self._plans[form] = plan, cost_of(signature, on_gpu=backend.asynchronous)
        return self._plans[form]

    def _add_kernel(self, form: bytes, slots: Sequence[int], scalars: Sequence[Any], site: str) -> _Kernel:
        if not self.stages or not isinstance(run := self.stages[-1], list):
            self.stages.append(run := [])
        run.append(_Kernel(*self._plan(form, site), slots, scalars, site))
        return run[-1]

    def _add_stages(
        self,
        schedule: Schedule,
        stages: Sequence[direct.Stage],
        slots: Sequence[int],
        scalars: Sequence[Any],
        site: str,
    ) -> None:
        self.scratch = max(self.scratch, schedule.scratch)
        slots, is_ahead = (*slots, SCRATCH), False
        for stage in stages:
            if isinstance(stage, Compute):
                plan, cost = self._plan(schedule.kernels[stage.kernel].pack(), site)
                if is_ahead and not plan.recordable:  # A graph ends here, and its transfers with it.
                    self.on_device.append(None)
                    is_ahead = False
                own = scalars if stage.is_own else ()
                self.on_device.append(_Kernel(plan, cost, [slots[at] for at in stage.slots], own, site))
            elif stage is not None or is_ahead:
                self.on_device.append(stage and [span._replace(slot=slots[span.slot]) for span in stage])
                is_ahead = stage is not None
        self.on_device += [None] * is_ahead

    def _add_rank(self, schedule: Schedule, slots: Sequence[int], args: Sequence[Any], site: str) -> None:
        number, *scalars = args
        self.launches += schedule.computes
        self.scratch = max(self.scratch, schedule.scratch)
        # A GPU is waited for once for all that a run of actions packs.
        apart = schedule.params["small"] and not self._backend.asynchronous
        slots, sizes = (*slots, SCRATCH), {}
        for piece in (by_message if apart else _between_kernels)(schedule.actions):
            if isinstance(piece, Compute):
                form, own = schedule.kernels[piece.kernel].pack(), scalars if piece.is_own else ()
                self._add_kernel(form, [slots[at] for at in piece.slots], own, site)
                continue
            for action in piece:
                if isinstance(action, Pack):
                    sizes[action.item] = action.region.layout.nbytes
                elif isinstance(action, Send):
                    self.sent += _BYTES_A_MESSAGE + sum(sizes.get(item, 0) for item in action.items)
            launched = schedule.kernels if Routine in map(type, piece) else ()
            plans = [self._plan(kernel.pack(), site)[0] for kernel in launched]
            whole = apart or not schedule.kernels
            passage = _Passage(piece, schedule.members, slots, number, apart, whole, plans)
            self.stages.append(passage)
            if passage.only(Pack, Send):
                self._hoist(passage)

    def _hoist(self, sending: _Passage) -> None:
        """Moves the last stage ahead of receives that it does not need, so that opposite copies cross."""
        at, read = len(self.stages) - 1, sending.regions()
        for earlier in reversed(self.stages[-_PASSED - 1 : -1]):
            if not (isinstance(earlier, _Passage) and earlier.only(Receive, Land)):
                break
            if any(written.overlaps(region) for written in earlier.regions() for region in read):
                break
            at -= 1
        self.stages.insert(at, self.stages.pop())


@dataclass(slots=True)
class Kernels:
    command_buffer: CommandBuffer
    seconds: float
    """How long it last took the host, or at first a guess."""
    site: str
    """That of its costliest op."""


class Traffic(NamedTuple):
    actions: Sequence[Action]
    members: Sequence[int]
    blocks: Mapping[int, Block]
    number: int
    kernels: Sequence[Kernel]


class Recording:
    """A script at its addresses. It holds memory until `release`."""

    def __init__(
        self, backend: Backend, script: Script, programs: Mapping[KernelSource, Any], blocks: Sequence[Block]
    ) -> None:
        self.blocks = blocks
        self.stages: list[Kernels | Traffic] = []
        self._backend = backend
        self._recorder = backend.recorder()
        self._scratch = backend.allocate(script.scratch)
        self.nbytes = script.scratch
        self.express: Express | None = None
        self.on_device: OnDevice | None = None
        try:
            self._record(script, programs)
        except BaseException:
            self.release()
            raise

    def _record(self, script: Script, programs: Mapping[KernelSource, Any]) -> None:
        own = [programs[kernel] for kernel in self._recorder.kernels]
        blocks = [*self.blocks, self._scratch]  # SCRATCH is -1.
        legs: list[CommandBuffer | Hop | None] = []

        def bound(kernel: _Kernel) -> Bound:
            plan, _, slots, args, site = kernel
            return Bound(
                plan, [programs[key] for key in plan.kernels], [blocks[at] for at in slots], args, site
            )

        if script.is_direct:
            stages = [bound(each) if isinstance(each, _Kernel) else each for each in script.on_device]
            self.on_device = OnDevice(
                self._backend, self._recorder, own, stages, blocks, script.members, script.rank
            )
        for stage in script.stages:
            if isinstance(stage, _Passage):
                used = {at: blocks[slot] for at, slot in enumerate(stage.slots)} | {SCRATCH: self._scratch}
                legs.append(stage.hop(blocks))
                launches = [plan.bind([programs[key] for key in plan.kernels]) for plan in stage.plans]
                kernels = [Kernel(launch, is_slow=self._backend.asynchronous) for launch in launches]
                self.stages.append(Traffic(stage.actions, stage.members, used, stage.number, kernels))
                continue
            guess = sum(kernel.cost for kernel in stage) / 1e6
            site = max(stage, key=lambda kernel: kernel.cost).site
            site += f", with {len(stage) - 1:,} more in one run" * (len(stage) > 1)
            legs.append(command_buffer := self._recorder.record(own, [*map(bound, stage)]))
            self.stages.append(Kernels(command_buffer, guess, site))
        sizes = (sum(span[1] for span in leg.spans) * leg.sends if type(leg) is Hop else 0 for leg in legs)
        self._sent_before = [0, *itertools.accumulate(sizes)]
        if any(isinstance(leg, Hop) for leg in legs):
            self.express = self._recorder.express(own, legs, script.members[script.rank], script.collectives)

    def sent_natively(self, way: Stretch) -> int:
        """The bytes that the native loop would have sent on coming this far. Only differences count."""
        return way.iteration * self._sent_before[-1] + self._sent_before[way.at]

    def release(self) -> None:
        self.stages, self.express, self.on_device = [], None, None
        self._recorder.release()
        self._backend.free(self._scratch)
