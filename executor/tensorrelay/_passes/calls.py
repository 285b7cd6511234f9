"""A checked call, but for its buffers and scalars. A line that runs again gives the same one."""

from collections.abc import Sequence
from typing import Any

from tensorrelay._client.token import GlobalToken, Token
from tensorrelay._ir import intervals
from tensorrelay._ir.instruction import Plan
from tensorrelay._ir.program import Loop
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.windows import Moving, Window, kin_of
from tensorrelay._passes.buffers import Buffer, Node, Scope, Source
from tensorrelay._passes.capture import Capture
from tensorrelay._passes.fusion import Fusion, Sink

WARM_UP = 16
"""How often a call goes by itself before it may join a run. One on ever new sizes never does."""


class Call:
    __slots__ = ("buffers", "gathered", "has_windows", "idle", "scalars", "site", "warming")

    def __init__(self, site: str, buffers: int, scalars: int) -> None:
        """The last two are how many it takes."""
        self.site = site
        self.buffers = buffers
        self.scalars = scalars
        self.gathered = 0
        """As in a `Plan`."""
        self.has_windows = False
        self.warming = WARM_UP
        self.idle = 0
        """How many more times it is to open no run."""

    def perform(
        self, fusion: Fusion, buffers: Sequence[Buffer], scalars: Sequence[Any], capture: Capture | None
    ) -> list[Token[Any]] | None:
        raise NotImplementedError


class Elementwise(Call):
    """Its buffers are its tensors', then its result's. The shifts of any windows end its scalars."""

    __slots__ = ("carriers", "has_interval", "loop", "numbers", "operands", "spec")

    def __init__(
        self,
        site: str,
        operands: Sequence[Spec | Moving | None],
        loop: Loop,
        spec: Spec,
        carriers: Sequence[Any],
        gathered: int,
    ) -> None:
        """`operands` has None for a scalar, and `carriers` what turns that into the kernel's number."""
        self.numbers = operands.count(None)
        windows = sum(isinstance(each, Moving) for each in operands)
        super().__init__(site, len(operands) - self.numbers + 1, self.numbers + windows)
        self.has_windows = windows > 0
        self.loop = loop
        self.operands = operands
        self.spec = spec
        self.carriers = carriers
        self.gathered = gathered
        dtypes = (kin_of(each).dtype for each in operands if each is not None)
        self.has_interval = intervals.has_rule(loop) and all(dtype.is_integer for dtype in dtypes)

    def interval(
        self, buffers: Sequence[Buffer], scalars: Sequence[Any], capture: Scope | None
    ) -> intervals.Interval | None:
        """That of its result, if it `has_interval`."""
        tensors, numbers = iter(buffers), iter(scalars)
        operands = [
            (next(numbers),) * 2 if each is None else next(tensors).bounds(kin_of(each).dtype, capture)
            for each in self.operands
        ]
        return intervals.of_result(self.loop, operands)

    def perform(
        self, fusion: Fusion, buffers: Sequence[Buffer], scalars: Sequence[Any], capture: Capture | None
    ) -> None:
        if fusion.staged:
            fusion.before(())
        sources: list[Source] = []
        tensors, operands = (
            0,
            _placed(self.operands, scalars[self.numbers :]) if self.has_windows else self.operands,
        )
        for spec in operands:
            if spec is None:
                sources.append((None, scalars[len(sources) - tensors]))
            else:
                sources.append((buffers[tensors], spec))
                tensors += 1
        fusion.defer(Node(self.site, self.loop, sources, buffers[-1], self.spec, capture))


class Ending(Call):
    """An assignment or a reduction, which ends a fused kernel. Its buffers are its source and its output."""

    __slots__ = ("is_in_place", "is_update", "loop", "numbers", "output", "sink", "source", "values")

    def __init__(
        self,
        site: str,
        loop: Loop,
        source: Spec | Moving,
        values: Spec,
        sink: Sink,
        output: Spec | Moving,
        numbers: int = 0,
        *,
        is_update: bool = False,
    ) -> None:
        """The kernel runs at the spec `values`. An update's source is a result that nobody else holds."""
        super().__init__(site, 2, numbers + isinstance(source, Moving) + isinstance(output, Moving))
        self.has_windows = self.scalars > numbers
        self.numbers = numbers
        self.loop = loop
        self.source: Any = source
        self.values = values
        self.sink = sink
        self.output: Any = output
        self.is_update = is_update and source is output
        self.is_in_place = False
        """Whether the output is also the first operand of the source, as in `x[i] += y`."""

    def perform(
        self, fusion: Fusion, buffers: Sequence[Buffer], scalars: Sequence[Any], capture: Capture | None
    ) -> None:
        (source, output), read, written = buffers, self.source, self.output
        if self.has_windows:
            read, written = _placed((read, written), scalars[self.numbers :])
            # Only by sharing one shift do two windows of a template show that they are the same.
            if self.is_in_place and source.node and source.node.sources[0][0] is output:
                written = source.node.sources[0][1]
        if fusion.staged or fusion.garbage:
            fusion.before(())
        if not (
            self.is_update
            and output.node
            and output.node.spec is written
            and fusion.supersede(output, source)
        ):
            node = Node(self.site, self.loop, ((source, read),), output, self.values, capture)
            fusion.stage(node, self.sink, written, scalars[: self.numbers])


class Joining(Call):
    """A concatenation, which ends a fused kernel for each part. Its buffers are the parts and its output."""

    __slots__ = ("loop", "output", "parts", "sink")

    def __init__(self, site: str, loop: Loop, parts: Sequence[Spec], sink: Sink, output: Spec) -> None:
        super().__init__(site, len(parts) + 1, 0)
        self.loop = loop
        self.parts = parts
        self.sink = sink
        self.output = output

    def perform(
        self, fusion: Fusion, buffers: Sequence[Buffer], scalars: Sequence[Any], capture: Capture | None
    ) -> None:
        if fusion.staged or fusion.garbage:
            fusion.before(())
        sources = [*zip(buffers, self.parts, strict=False)]
        fusion.stage(
            Node(self.site, self.loop, sources, buffers[-1], self.output, capture), self.sink, self.output
        )


class Planned(Call):
    """Any other op. Its buffers are its operands, then its results."""

    __slots__ = ("kind", "plan")

    def __init__(self, site: str, plan: Plan, operands: int, scalars: int) -> None:
        super().__init__(site, operands + len(plan.results), scalars)
        self.plan = plan
        last = plan.instructions[-1].form
        self.kind = GlobalToken if last.is_collective or len(last.workers) > 1 else Token
        """That of its token."""

    def perform(
        self, fusion: Fusion, buffers: Sequence[Buffer], scalars: Sequence[Any], capture: Capture | None
    ) -> list[Token[Any]]:
        return fusion.run(self.site, self.plan, buffers, scalars, capture)


def _placed(specs: Sequence[Any], shifts: Sequence[Any]) -> list[Any]:
    each_shift = iter(shifts)
    return [Window(spec.kin, next(each_shift)) if isinstance(spec, Moving) else spec for spec in specs]
