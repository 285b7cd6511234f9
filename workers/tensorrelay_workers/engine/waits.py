"""Says what each held op lacks."""

from collections.abc import Collection, Mapping
from itertools import islice

from tensorrelay_workers.engine.op import Op
from tensorrelay_workers.engine.tracker import DependencyTracker
from tensorrelay_workers.protocol.questions import MAX_HELD, Lack


def lacks(
    held: Mapping[int, Op], tracker: DependencyTracker, parked: Collection[int]
) -> dict[int, tuple[Lack, int]]:
    ops = list(islice(held.values(), MAX_HELD))
    leaders = {follower.id: op.id for op in reversed(ops) for follower in op.followers}

    def lack(op: Op) -> tuple[Lack, int]:
        if op.started:
            return Lack.PEERS if op.step.is_collective else Lack.NOTHING, 0
        firsts = (tracker.queues[phase.buffer].first for phase in op.phases)
        if ahead := [next(iter(first.ops)) for first in firsts if first and op.id not in first.ops]:
            return Lack.BUFFER, min(ahead)
        if op.id in leaders:
            return Lack.AFTER, leaders[op.id]
        if externals := op.unresolved - {0} if op.step.metered else op.unresolved:
            return Lack.EXTERNAL, min(externals)
        if op.step.run is None:
            return Lack.KERNEL, 0
        return Lack.MEMORY if op.id in parked else Lack.CREDIT if op.unresolved else Lack.NOTHING, 0

    return {op.id: lack(op) for op in ops}
