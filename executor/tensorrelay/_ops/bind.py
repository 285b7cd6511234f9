"""The one way by which an op that is not fused gets from its arguments into the stream."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.site import op_of
from tensorrelay._ir.strategy import Apart
from tensorrelay._ir.windows import shifts_of
from tensorrelay._ops import checks, orders
from tensorrelay._ops.handle import Handle, Tensor, tensor_of
from tensorrelay._passes import mirrors, replicas
from tensorrelay._passes.calls import Planned
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import PerformanceWarning

LARGE_BYTES = 64 << 20
"""Gathering or replicating more than this, unasked, gives a warning."""


@dataclass(slots=True)
class Bound:
    tokens: Sequence[Token[Any]]
    """The first has the externals, and the last ends the op."""
    results: Sequence[Tensor]
    call: Planned | None = None
    """What stands for it, if it has been put off."""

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
    may_wait: bool = True,
) -> Bound:
    """Checks the handles, plans the op with whatever moves it needs, and submits it.

    With no `out`, the primitive makes its own results. The operands must belong to `stream`, which by default
    is that of the first. `weight` counts the host data among the scalars.

    With `may_wait`, a tuple of scalars and no dependency, the op may be put off for automatic replay. Its
    token is then fit only for the user.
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
            if (buffer.is_special and buffer.is_tracked) or handle._ended or handle._stream is not stream:
                is_plain = False
        if not is_plain:
            checks.require_usable(stream, site, handles)
        count = len(scalars) if is_plain and type(scalars) is tuple else None
        try:
            plan = stream.planner.plan(
                site, primitive, specs, buffers, len(out), checks_workers=True, scalars=count
            )
        except Apart as apart:
            raise checks.misplaced(site, apart.worker, handles[apart.position]) from None
        if plan.takes_shifts:
            scalars = (*scalars, *shifts_of(*specs))
        if type(after) is not tuple or after:
            after = checks.dependencies(stream, site, after)
        for at in plan.writes:
            buffers[at].interval = None
            if buffers[at].read_only:
                handles[at]._refuse_if_read_only(op_of(site))
        if not is_plain:
            for at in plan.reads:
                replicas.require_equal(stream, site, handles[at]._value)
        if plan.gathered > LARGE_BYTES:
            warn_of_gather(stream, site, plan.gathered)
        results: list[Tensor] = []
        for spec in plan.results:
            # `blank` would take the lock and look for a capture again, which costs half a microsecond.
            capture = None if is_plain else stream.capture()
            buffers.append(stream.dispatcher.new_buffer(spec.mask, spec.shard_bytes, capture))
            results.append(tensor_of(stream, buffers[-1], spec))
            orders.inherit(results[-1], inputs)
        if is_plain:
            if may_wait and type(scalars) is tuple and plan.instructions and not (after or externals):
                replayer, call = stream.replayer, plan.calls.get(site)
                if call is None:
                    call = plan.calls[site] = Planned(site, plan, len(handles), len(scalars))
                promised = (replayer.promises.token(site, call.kind),)
                if replayer.opens(call, buffers, scalars, promised):
                    return Bound(promised, results, call)
            return Bound(stream.run(site, plan, buffers, scalars, after, externals, weight), results)
        try:
            tokens = stream.run(site, plan, buffers, scalars, after, externals, weight)
            for at in plan.writes:
                if any(leaf.replicas for leaf in buffers[at].leaves):
                    replicas.written(stream, site, handles[at]._value, is_read=at in plan.reads)
        finally:
            if not stream.loop.closed:
                mirrors.write_through(stream, site, [buffers[at] for at in plan.writes])
        return Bound(tokens, results)


def issue(
    stream: Stream,
    site: str,
    primitive: Primitive,
    handles: Sequence[Handle],
    outputs: int,
    scalars: tuple[Any, ...],
    after: Any,
) -> Token[Any]:
    """`bind` for an op that makes no result, with the case of a steady loop spelt out.

    The last `outputs` of the handles are its outputs.
    """
    replayer, key = stream.replayer, None
    with stream.lock:
        if replayer.calls and type(after) is tuple and not after:
            buffers, ids, parts = [], [], [site, primitive, outputs, len(scalars)]
            for handle in handles:
                buffer = handle._buffer
                if buffer.is_special or buffer.read_only or handle._ended or handle._stream is not stream:
                    break
                buffers.append(buffer)
                ids.append(buffer.id)
                parts += handle._spec, ids.index(buffer.id)
            else:
                if (call := replayer.known.get(key := (*parts,))) is not None:
                    token = replayer.promises.token(site, call.kind)
                    for at in call.plan.writes:
                        buffers[at].interval = None
                    if replayer.takes(call, buffers, scalars, (token,)):
                        stream.planner.kernels._lookups += call.plan.lookups
                        return token
        reads = len(handles) - outputs
        bound = bind(
            site,
            primitive,
            *handles[:reads],
            out=handles[reads:],
            scalars=scalars,
            after=after,
            stream=stream,
        )
        if key and bound.call and not bound.call.plan.takes_shifts:
            replayer.learn(key, bound.call)
        return bound.token


def warn(site: str, message: str, category: type[Warning]) -> None:
    """At the user's line."""
    line = site.partition(" at ")[2]
    path, _, number = line.rpartition(":")
    warnings.warn_explicit(
        f"{op_of(site)}: {message}", category, path or line, int(number) if number.isdigit() else 0
    )


def warn_of_gather(stream: Stream, site: str, nbytes: int) -> None:
    if (line := site.partition(" at ")[2]) not in stream.warned and len(stream.workers) > 1:
        message = (
            f"a worker needs the whole of a tensor of {nbytes / 2**20:,.0f} MiB, so it is "
            "gathered or replicated each time. Split the operands alike, or make that copy once with "
            ".reshard or .to"
        )
        warn(site, message, PerformanceWarning)
        stream.warned.add(line)
