"""The one way by which an op that is not fused gets from its arguments into the stream."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tensorrelay._client.token import Token
from tensorrelay._ir.placement import Kind
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.site import op_of
from tensorrelay._ir.strategy import Apart
from tensorrelay._ops import checks
from tensorrelay._ops.handle import Handle, Tensor, blank
from tensorrelay._passes import mirrors, replicas
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import PerformanceWarning

LARGE_BYTES = 64 << 20
"""Gathering or replicating more than this, unasked, gives a warning."""


class Bound(NamedTuple):
    tokens: Sequence[Token[Any]]
    """One for each instruction. The first has the externals, and the last ends the op."""
    results: Sequence[Tensor]

    @property
    def token(self) -> Token[Any]:
        return self.tokens[-1]

    @property
    def result(self) -> Tensor:
        return self.results[0]


def bind(
    site: str,
    primitive: Primitive,
    *inputs: Handle,
    out: Sequence[Handle] = (),
    scalars: Any = (),
    after: Any = (),
    externals: Any = (),
    weight: int = 0,
    stream: Stream | None = None,
    key: Hashable = None,
    may_wait: bool = True,
) -> Bound:
    """Checks the handles, plans the op with whatever moves it needs, and submits it.

    With no `out`, the primitive makes its own results. The operands must belong to `stream`, which by default
    is that of the first. `weight` counts the host data among the scalars. `key` is for `Stream.repeat`.
    """
    handles = (*inputs, *out) if out else inputs
    stream = stream or handles[0]._stream
    with stream.lock:
        if may_wait and stream.commands.is_congested:
            stream.wait_for_capacity({worker for handle in handles for worker in handle._spec.layouts})
        buffers, specs, is_plain = [], [], not (stream.loop.closed or stream.captures)
        for handle in handles:
            buffer = handle._buffer
            buffers.append(buffer)
            specs.append(handle._spec)
            if (
                handle._ended
                or handle._stream is not stream
                or buffer.capture
                or buffer.is_element
                or buffer.parts
                or buffer.replicas
                or buffer.mirrors
            ):
                is_plain = False
        if not is_plain:
            checks.require_usable(stream, site, handles)
        try:
            plan = stream.planner.plan(site, primitive, specs, buffers, len(out), checks_workers=True)
        except Apart as apart:
            raise checks.misplaced(site, apart.worker, handles[apart.position]) from None
        if type(after) is not tuple or after:
            after, key = checks.dependencies(stream, site, after), None
        if not is_plain:
            for at in plan.writes:
                handles[at]._refuse_if_element(op_of(site))
            for at in plan.reads:
                replicas.require_equal(stream, site, handles[at]._value)
        if plan.gathered > LARGE_BYTES:
            warn_of_gather(stream, site, plan.gathered)
        if key is not None and not _is_repeatable(
            len(plan.instructions), [handles[at] for at in plan.writes]
        ):
            key = None
        results = [blank(stream, spec) for spec in plan.results]
        for result in results:
            buffers.append(result._buffer)
        if is_plain:
            return Bound(stream.run(site, plan, buffers, scalars, after, externals, weight, key), results)
        try:
            tokens = stream.run(site, plan, buffers, scalars, after, externals, weight, key)
            for at in plan.writes:
                if any(leaf.replicas for leaf in buffers[at].leaves):
                    replicas.written(stream, site, handles[at]._value, is_read=at in plan.reads)
        finally:
            if not stream.loop.closed:
                mirrors.write_through(stream, site, [buffers[at] for at in plan.writes])
        return Bound(tokens, results)


def _is_repeatable(instructions: int, written: Sequence[Handle]) -> bool:
    buffer, spec = written[0]._value
    is_whole_buffer = buffer.mask == spec.mask and buffer.parts is None
    return instructions == len(written) == 1 and is_whole_buffer and spec.placement.kind <= Kind.FLOATING


def warn_of_gather(stream: Stream, site: str, nbytes: int) -> None:
    if (line := site.partition(" at ")[2]) not in stream.warned:
        path, _, number = line.rpartition(":")
        message = (
            f"{op_of(site)}: a worker needs the whole of a tensor of {nbytes / 2**20:,.0f} MiB, so it is "
            "gathered or replicated each time. Split the operands alike, or make that copy once with "
            ".reshard or .to"
        )
        warnings.warn_explicit(
            message, PerformanceWarning, path or line, int(number) if number.isdigit() else 0
        )
        stream.warned.add(line)
