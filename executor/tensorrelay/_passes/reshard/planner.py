"""The one cache of plans. An op is checked, placed and lowered for its workers only the first time."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorrelay._client.client import Client
from tensorrelay._client.registry import LiveRegistry
from tensorrelay._ir import strategy
from tensorrelay._ir.instruction import Plan
from tensorrelay._ir.placement import PerWorker, workers_of
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._passes.buffers import Buffer
from tensorrelay._passes.reshard.builder import Builder, Machine

MAX_BYTES = 16 << 20
"""Of the signatures in the cache."""


class Planner:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._plans: dict[Any, Plan] = {}
        self._nbytes = 0
        self._machines: list[Machine] = []
        self.kernels = LiveRegistry(client.lock, self.forget)
        client.pool.on_loss.append(lambda _: self.forget())
        client.pool.on_start.append(self.forget)
        self.forget()

    def forget(self) -> None:
        """A worker or a kernel has changed."""
        pool = self._client.pool
        self._plans.clear()
        self._nbytes = 0
        self._client.commands.repeatable.clear()
        self._machines = [
            Machine(info.device, info.node, queue.peer and queue.peer.numerics)
            for info, queue in zip(pool.infos, pool.queues, strict=True)
        ]

    def plan(
        self,
        site: str,
        primitive: Primitive,
        specs: Sequence[Spec],
        buffers: Sequence[Buffer],
        outputs: int,
        *,
        checks_workers: bool = False,
    ) -> Plan:
        """The last `outputs` operands are written. With none, the plan makes its own results."""
        ids = [buffer.id for buffer in buffers]
        aliases = _aliases_by_worker(buffers) if 0 in ids else tuple(map(ids.index, ids))
        key = (primitive, outputs, aliases, checks_workers, *specs)
        if (plan := self._plans.get(key)) is None:
            plan = self._make(op_of(site), primitive, specs, aliases, outputs, checks_workers)
            if len(self._plans) >= CACHED or self._nbytes > MAX_BYTES:
                self._plans.clear()
                self._nbytes = 0
            self._nbytes += sum(each.form.nbytes for each in plan.instructions)
            self._plans[key] = plan
        elif plan.lookups:
            self.kernels._lookups += 1
        return plan

    def _make(
        self,
        op: str,
        primitive: Primitive,
        specs: Sequence[Spec],
        aliases: Sequence[Any],
        outputs: int,
        checks_workers: bool,
    ) -> Plan:
        builder = Builder(op, self._machines, self._replacement, aliases)
        refs, count = [*map(Ref, range(len(specs)), specs)], len(specs) - outputs
        outlines = () if outputs else primitive.infer(*specs)
        if checks_workers and not primitive.copies:
            strategy.require_together(specs)
        if outlines:
            placement = primitive.place(specs, outlines[0][1])
            refs += [builder.result(Spec.fresh(dtype, shape, placement)) for dtype, shape in outlines]
        builder.apply(primitive, refs[:count], refs[count:])
        return builder.finish()

    def _replacement(self, op: str, name: str, dtype: str, device: str) -> Mapping[str, Any]:
        code = self.kernels._choose(op, name, dtype, device).code
        return {} if code is None else code.params()


def _aliases_by_worker(buffers: Sequence[Buffer]) -> tuple[int | PerWorker[int], ...]:
    """A tensor that the user joined from parts may share a buffer with another on only some workers."""
    numbers: dict[int, int] = {}
    return tuple(
        numbers.setdefault(buffer.id, len(numbers))
        if buffer.id
        else PerWorker(
            {at: numbers.setdefault(buffer.on(at).id, len(numbers)) for at in workers_of(buffer.mask)}
        )
        for buffer in buffers
    )
