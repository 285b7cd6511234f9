"""Moving values: host to workers, workers to host, and the user's own copies between workers.

A copy between two workers is a collective of two. A large transfer is metered: each end asks for credit once
it lacks nothing else.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay._client.credits import Transfer
from tensorrelay._client.queue import BYTES_A_UNIT
from tensorrelay._client.token import Token
from tensorrelay._ir.basics import Copy
from tensorrelay._ir.placement import Kind, PerWorker, Placement
from tensorrelay._ir.primitive import Kernel
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.windows import kin_of
from tensorrelay._ops import checks, joins, orders
from tensorrelay._ops.bind import bind, issue
from tensorrelay._ops.handle import Tensor, blank, tensor_of
from tensorrelay._passes.capture import outside
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.reshard.exchange import Exchange
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.payload import INLINE_BYTES, ArrayPayload, Holds, Serialized, Stored, ship
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE


class End(Composite):
    """A worker's end of a transfer: an import or an export."""

    kind: str
    metered: bool = False
    first_only: bool = False
    """Whether only the first copy of a replicated tensor takes part. After an import, it is broadcast."""

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (ref,) = (*inputs, *outputs)
        workers = ref.spec.placement.workers
        plan.local(self, ref, scalars=None, workers=workers[:1] if self.first_only else workers)
        if self.first_only and outputs:
            plan.broadcast(ref, workers[0])

    def lower(self, worker: int, *operands: Region) -> Kernel:
        access = WRITE if self.kind == "import" else READ
        return Kernel(self.kind, [("tensor", access, operands[0])], {"metered": self.metered})


class Across(Composite):
    """A copy between two workers, in which both take part even if it is empty."""

    copies = True
    metered: bool
    """Whether the driver resolves each rank's first external dependency when there is credit."""

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        exchange = Exchange(inputs, outputs)
        (source,), (target,) = inputs[0].spec.layouts, outputs[0].spec.layouts
        src, dst = (Region(slot, spec.view) for slot, spec in (*inputs, *outputs))
        exchange.move(source, src, target, dst)
        plan.exchange(exchange, metered=self.metered)


_EXPORT = End("export", False, True)


def _weight(nbytes: int) -> int:
    return nbytes // BYTES_A_UNIT if nbytes <= INLINE_BYTES else 0


def pack(stream: Stream, site: str, payload: Serialized) -> Serialized | Stored:
    """Copies host data out of the caller's hands."""
    try:
        return ship(payload, stream.loop.host.put)
    except Exception as error:
        raise Failure.of(error, 0, site).exception() from error


def _meter(
    stream: Stream, token: Token[Any], route: Hashable, nbytes: int, start: Callable[[], None]
) -> None:
    credits, transfer = stream.client.pool.credits, Transfer(token._id, [token], route, nbytes, start)
    stream.table.listen(token, lambda _: credits.end(transfer))
    if not token._done:
        credits.add(transfer)


# From the host


def _shares(spec: Spec, host: NDArray[Any]) -> tuple[dict[int, NDArray[Any]], bool]:
    """What each worker is sent, and whether that is only the first, which then broadcasts it."""
    if spec.placement.axis is not None:
        return {
            worker: host[tuple(slice(*span) for span in box)] for worker, box in spec.boxes.items()
        }, False
    workers = spec.placement.workers
    first_only = len(workers) > 1 and host.nbytes > INLINE_BYTES
    return dict.fromkeys(workers[:1] if first_only else workers, host), first_only


def upload(site: str, dst: Tensor, host: NDArray[Any], after: Any = ()) -> Token[None]:
    """Takes the values as they are now."""
    stream, spec = dst._stream, dst._spec
    checks.require_usable(stream, site, (dst,))
    if (capture := stream.capture()) is not None:
        frozen = outside(lambda: uploaded(stream, site, host.reshape(spec.shape), spec.placement))
        capture.constants.append(frozen)
        capture.frozen.append(frozen._buffer)
        return copy(site, dst, frozen, after)
    stream.wait_for_capacity(spec.layouts)
    shares, first_only = _shares(spec, host)
    args, externals = PerWorker[Any](), PerWorker[Any]()
    for worker, share in shares.items():
        payload = pack(stream, site, ArrayPayload.of(share))
        args[worker], externals[worker] = (None, (payload,)) if isinstance(payload, Stored) else (payload, ())
    weight, end = (
        max(share.nbytes for share in shares.values()) // BYTES_A_UNIT,
        End("import", False, first_only),
    )
    own, opened = (args[worker], externals[worker]) if len(shares) == 1 else (args, externals)
    return bind(
        site, end, out=(dst,), scalars=own, after=after, externals=opened, weight=weight, may_wait=False
    ).token


def uploaded(stream: Stream, site: str, host: NDArray[Any], placement: Placement) -> Tensor:
    tensor = blank(stream, Spec.fresh(checks.dtype(op_of(site), host.dtype), host.shape, placement))
    tensor._buffer.is_reordered = orders.is_doubtful(host)
    upload(site, tensor, host)
    return tensor


def beside(stream: Stream, site: str, host: NDArray[Any], placement: Placement, shape: Shape) -> Tensor:
    """Uploads an array where it lines up, by broadcasting, with a tensor of this placement and shape."""
    axis = placement.axis
    if axis is not None:
        at = axis - len(shape) + host.ndim
        axis = at if at >= 0 and host.shape[at] == shape[axis] else None
    return uploaded(stream, site, host, placement.along(axis))


def lend(site: str, dst: Tensor, host: NDArray[Any], after: Any = ()) -> Token[None]:
    """Takes the values on another thread, when the workers are ready for them."""
    stream = dst._stream
    shares, first_only = _shares(dst._spec, host)
    if max(share.nbytes for share in shares.values()) <= INLINE_BYTES or stream.capture():
        return upload(site, dst, host, after)

    def stored(token: Token[Any], ref: Any, error: BaseException | None) -> None:
        stream.table.resolve(token, 0, Stored(ref) if error is None else Failure.of(error, token._id, site))

    def start(token: Token[Any], share: NDArray[Any]) -> None:
        threads, then = stream.loop.host, stream.loop.locked(partial(stored, token))
        threads.background("transfer", lambda: threads.put(ArrayPayload.of(share)), then)

    def submit() -> Token[None]:
        with stream.client.withdrawing():
            bound = bind(
                site,
                End("import", True, first_only),
                out=(dst,),
                scalars=None,
                after=after,
                externals=(None,),
            )
            for worker, share in shares.items():
                rank = bound.tokens[0]._on(worker)
                _meter(stream, rank, ("host", worker), share.nbytes, partial(start, rank, share))
        return bound.token

    return stream.atomically(shares, submit)


def adopt(site: str, dst: Tensor, ref: Any, after: Any) -> Token[None]:
    """Takes the values from a user's ObjectRef, which only the worker fetches."""
    externals, weight = (Stored(ref, Holds.VALUE),), _weight(dst._spec.nbytes)
    return bind(
        site, End("import"), out=(dst,), scalars=None, after=after, externals=externals, weight=weight
    ).token


# To the host


def read(stream: Stream, site: str, src: Tensor, after: Any = ()) -> Token[NDArray[Any]]:
    spec = src._spec
    is_whole = not spec.is_sharded or spec.placement.kind is Kind.REPLICATED
    if is_whole and spec.shard_bytes < BYTES_A_UNIT and not src._buffer.is_element:
        return bind(site, _EXPORT, src, after=after, stream=stream).token

    def submit() -> Token[NDArray[Any]]:
        with stream.client.withdrawing():
            ranks, axis = exports(stream, site, _in_place(src), after), src._spec.placement.axis
            if len(ranks) == 1:
                return ranks[0]
            return joins.assembled(stream, site, ranks, partial(np.concatenate, axis=axis))

    return stream.atomically(src._spec.placement.workers, submit)


def exports(stream: Stream, site: str, src: Tensor, after: Any) -> list[Token[Any]]:
    """Under the lock: a token for the values of each shard, or of the one copy that is read."""
    spec = kin_of(src._spec)
    stream.wait_for_capacity(spec.layouts)
    first_only = spec.placement.kind is Kind.REPLICATED
    sizes = {worker: layout.nbytes for worker, layout in [*spec.layouts.items()][: 1 if first_only else None]}
    largest = max(sizes.values())
    end = End("export", largest > INLINE_BYTES, first_only)
    token = bind(
        site,
        end,
        src,
        after=after,
        externals=(None,) * end.metered,
        weight=_weight(largest),
        stream=stream,
        may_wait=False,
    ).token
    ranks = [*map(token._on, sizes)]
    for (worker, nbytes), rank in zip(sizes.items(), ranks, strict=True) if end.metered else ():
        _meter(stream, rank, (worker, "host"), nbytes, partial(stream.table.resolve, rank, 0, None))
    return ranks


def _in_place(tensor: Tensor) -> Tensor:
    """An element that has not had to be copied yet is read where it lies, with no kernel and no memory."""
    buffer = tensor._buffer
    if buffer.is_element and not (tensor.shape or tensor._ended or buffer.capture):
        tensor._stream.fusion.unstage()  # That may be a write to its source.
        if buffer.node is not None and buffer.node.loop.op == "astype":
            ((source, spec),) = buffer.node.sources
            if source is not None and spec.dtype == tensor._spec.dtype:
                return tensor_of(tensor._stream, source, spec)
    return tensor


# Between workers


def copy(site: str, dst: Tensor, src: Tensor, after: Any = ()) -> Token[None]:
    """Between any two placements."""
    stream, source, target = dst._stream, src._spec, dst._spec
    is_apart = source.mask != target.mask and not (source.is_sharded or target.is_sharded)
    if not is_apart or (stream.captures and stream.capture()):
        return issue(stream, site, _COPY, (src, dst), 1, (), after)
    if source.nbytes <= INLINE_BYTES:
        token = issue(stream, site, _ACROSS, (src, dst), 1, (), after)
        token._landing = dst._worker
        return token
    with stream.lock:
        stream.wait_for_capacity((src._worker, dst._worker))
        checks.require_usable(stream, site, (src, dst))
        mark = stream.table.last_id
        try:
            return _in_bulk(stream, site, dst, src, after)
        except BaseException:
            stream.client.withdraw(mark)
            raise


_COPY, _ACROSS = Copy(True), Across(False)


def _in_bulk(stream: Stream, site: str, dst: Tensor, src: Tensor, after: Any) -> Token[None]:
    route, nbytes, credits = (src._worker, dst._worker), src._spec.nbytes, stream.client.pool.credits
    metered = not credits.can_advance(route, nbytes)
    whole = bind(
        site, Across(metered), src, out=(dst,), after=after, externals=(None,) * metered, may_wait=False
    ).token
    landing = whole._on(dst._worker)
    if not whole._done:
        ranks = [whole._on(worker) for worker in route]
        landing._behind = (*landing._behind, *filter(None, [src._buffer.writer(src._worker)]))

        def start() -> None:
            for rank in ranks:
                stream.table.resolve(rank, 0, None)

        transfer = Transfer(whole._id, ranks, route, nbytes, start if metered else None)
        stream.table.listen(whole, lambda _: credits.end(transfer))
        credits.add(transfer)
    return landing
