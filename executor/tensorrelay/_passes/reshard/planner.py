"""The one cache of plans. An op is checked, placed and lowered for its workers only the first time."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorrelay._client.client import Client
from tensorrelay._client.registry import LiveRegistry
from tensorrelay._ir import strategy
from tensorrelay._ir.basics import Map
from tensorrelay._ir.instruction import Plan
from tensorrelay._ir.placement import PerWorker, workers_of
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.windows import Window, kin_of
from tensorrelay._passes.buffers import Buffer
from tensorrelay._passes.reshard.builder import Builder, Machine
from tensorrelay_workers.protocol.signature import WINDOWED

MAX_BYTES = 16 << 20
"""Of the signatures in the cache."""
_FIRST_WINDOW = 1 << 32
"""An alias above those of all buffers."""

_id_of, _moving_of = operator.attrgetter("id"), operator.attrgetter("moving")


class Planner:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._plans: dict[Any, Plan | None] = {}
        self._nbytes = 0
        self._machines: list[Machine] = []
        self.on_change: list[Callable[[], None]] = []
        """Each hears that plans made so far are not to be used again."""
        self.kernels = LiveRegistry(client.lock, self.forget)
        client.pool.on_loss.append(lambda _: self.forget())
        client.pool.on_start.append(self.forget)
        self.forget()

    def forget(self) -> None:
        """A worker or a kernel has changed."""
        pool = self._client.pool
        self._plans.clear()
        self._nbytes = 0
        for listener in self.on_change:
            listener()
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
        scalars: int | None = None,
    ) -> Plan:
        """The last `outputs` operands are written. With none, the plan makes its own results.

        Given the count of the op's scalars, it may be a plan for every position of the windows among `specs`.
        """
        ids = [*map(_id_of, buffers)]
        aliases = _aliases_by_worker(buffers) if 0 in ids else (*map(ids.index, ids),)
        key = (primitive, outputs, aliases, checks_workers, *specs)
        plan = self._plans.get(key)
        if plan is None and any(map(_moving_of, specs)):
            if scalars is not None:
                apart = _aliases_of_windows(specs, aliases)
                key = (scalars, apart, *key[:4], *(spec.moving or spec for spec in specs))
                if key not in self._plans:
                    self._keep(
                        key,
                        self._windowed(
                            op_of(site), primitive, specs, aliases, apart, outputs, checks_workers, scalars
                        ),
                    )
                plan = self._plans[key]
            if plan is None:
                specs = [spec.real if isinstance(spec, Window) else spec for spec in specs]
                return self.plan(site, primitive, specs, buffers, outputs, checks_workers=checks_workers)
        elif plan is None:
            builder = Builder(op_of(site), self._machines, self._replacement, aliases)
            self._keep(key, plan := _make(builder, primitive, specs, outputs, checks_workers))
            return plan
        self.kernels._lookups += plan.lookups
        return plan

    def _keep(self, key: Any, plan: Plan | None) -> None:
        if len(self._plans) >= CACHED or self._nbytes > MAX_BYTES:
            self._plans.clear()
            self._nbytes = 0
        self._nbytes += sum(each.form.nbytes for each in plan.instructions) if plan else 0
        self._plans[key] = plan

    def _windowed(
        self,
        op: str,
        primitive: Primitive,
        specs: Sequence[Spec],
        aliases: Sequence[Any],
        apart: Sequence[Any],
        outputs: int,
        checks_workers: bool,
        scalars: int,
    ) -> Plan | None:
        """Each window is planned as a buffer of its own, though it may overlap others in its buffer."""
        windows = [at for at, spec in enumerate(specs) if spec.moving]
        builder = Builder(op, self._machines, self._replacement, apart)
        builder.shift(windows, scalars)

        def unsure(written: int) -> list[int]:
            return [
                at
                for at, alias in enumerate(aliases)
                if (specs[at].moving or specs[written].moving)
                and apart[at] != apart[written]
                and not _numbers(alias).isdisjoint(_numbers(aliases[written]))
            ]

        aside = unsure(-1) if isinstance(primitive, Map) else []
        plan = _make(builder, primitive, [*map(kin_of, specs)], outputs, checks_workers, aside)
        kinds = {signature.kind for each in plan.instructions for signature in each.form.signatures.values()}
        return plan if kinds <= WINDOWED and (aside or not any(map(unsure, plan.writes))) else None

    def _replacement(self, op: str, name: str, dtype: str, device: str) -> Mapping[str, Any]:
        code = self.kernels._choose(op, name, dtype, device).code
        return {} if code is None else code.params()


def _make(
    builder: Builder,
    primitive: Primitive,
    specs: Sequence[Spec],
    outputs: int,
    checks_workers: bool,
    aside: Sequence[int] = (),
) -> Plan:
    """The inputs at the positions in `aside` are copied first."""
    refs, count = [*map(Ref, range(len(specs)), specs)], len(specs) - outputs
    outlines = () if outputs else primitive.infer(*specs)
    if checks_workers and not primitive.copies:
        strategy.require_together(specs)
    if outlines:
        placement = primitive.place(specs, outlines[0][1])
        refs += [builder.result(Spec.fresh(dtype, shape, placement)) for dtype, shape in outlines]
    for at in aside:
        refs[at] = builder.copied(refs[at], specs[at].placement)
    builder.apply(primitive, refs[:count], refs[count:])
    return builder.finish()


def _aliases_of_windows(specs: Sequence[Spec], aliases: Sequence[Any]) -> tuple[Any, ...]:
    """Numbers each window as a buffer of its own, unless another is the very same."""
    places = [
        (alias, spec.kin, spec.shift) if isinstance(spec, Window) else None
        for spec, alias in zip(specs, aliases, strict=True)
    ]
    return tuple(
        alias if place is None else _FIRST_WINDOW + places.index(place)
        for place, alias in zip(places, aliases, strict=True)
    )


def _numbers(alias: int | PerWorker[int]) -> set[int]:
    return {alias} if isinstance(alias, int) else set(alias.values())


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
