"""An op as a row of *legs*, each one kernel's launch or one message, which can be run one at a time."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Plan
from tensorrelay_workers.backends.relocation import Relocatable
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import Operand, Signature
from tensorrelay_workers.runtime.schedule import Action, Compute, Land, Pack, Receive, Schedule, Send


class Kernel:
    def __init__(self, plan: Plan, loaded: Mapping[KernelSource, Any], operands: int) -> None:
        self._plan = plan
        self._programs = [loaded[source] for source in plan.kernels]
        self._operands = operands
        self.launch = plan.bind(self._programs)

    @cached_property
    def relocatable(self) -> Relocatable | None:
        return Relocatable(self._plan, self._programs, self._operands) if self._plan.recordable else None


class Launching(NamedTuple):
    kernel: Kernel
    operands: Sequence[int]
    """Positions among the op's, or SCRATCH."""
    is_own: bool
    """Whether it takes the op's scalars."""
    actions: Sequence[Action] = ()


class Passing(NamedTuple):
    sends: bool
    worker: int
    step: int
    items: Sequence[int]
    regions: Sequence[Region]
    actions: Sequence[Action]


class Legs(NamedTuple):
    legs: Sequence[Launching | Passing]
    operands: Sequence[Operand]
    scratch: int = 0
    launches: int = 1
    """What it counts as in `stats`."""


def of_kernel(signature: Signature, plan: Plan, loaded: Mapping[KernelSource, Any]) -> Legs:
    count = len(signature.operands)
    return Legs([Launching(Kernel(plan, loaded, count), range(count), True)], signature.operands)


def of_rank(
    signature: Signature, schedule: Schedule, plans: Sequence[Plan], loaded: Mapping[KernelSource, Any]
) -> Legs:
    """Of a small collective. `plans` are those of the schedule's kernels."""
    legs: list[Launching | Passing] = []
    for piece in by_message(schedule.actions):
        if isinstance(piece, Compute):
            kernel = Kernel(plans[piece.kernel], loaded, len(piece.slots))
            legs.append(Launching(kernel, piece.slots, piece.is_own, [piece]))
            continue
        (message,) = (action for action in piece if isinstance(action, Send | Receive))
        moves = [action for action in piece if isinstance(action, Pack | Land)]
        items, regions = [each.item for each in moves], [each.region for each in moves]
        legs.append(
            Passing(
                isinstance(message, Send), schedule.members[message.peer], message.step, items, regions, piece
            )
        )
    return Legs(legs, signature.operands, schedule.scratch, schedule.computes)


def by_message(actions: Sequence[Action]) -> list[Compute | list[Action]]:
    """Each send with the packs of its items, and each receive with the lands that follow it."""
    pieces: list[Any] = []
    packs: dict[int, Pack] = {}
    for action in actions:
        match action:
            case Pack():
                packs[action.item] = action
            case Send():
                pieces.append([*(packs[item] for item in action.items), action])
            case Receive():
                pieces.append([action])
            case Land():
                pieces[-1].append(action)
            case Compute():
                pieces.append(action)
    return pieces
