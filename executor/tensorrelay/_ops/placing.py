"""Putting a tensor on the workers, changing its placement, and taking it apart into shards."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorrelay._ir import strategy, views
from tensorrelay._ir.basics import Copy
from tensorrelay._ir.placement import Kind, Placement
from tensorrelay._ir.primitive import Outline
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks, files, memory, orders, transfer
from tensorrelay._ops.bind import bind
from tensorrelay._ops.checkpoint_order import Ticket
from tensorrelay._ops.handle import Tensor, tensor_of
from tensorrelay._passes import replicas
from tensorrelay._passes.buffers import Buffer
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.files.stored import StoredArray
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape, resized
from tensorrelay_workers.protocol.signature import WRITE


def spread(stream: Stream, op: str, shape: Shape, axis: Any) -> Placement:
    """Over all workers: evenly along an axis, or with None replicated."""
    if axis is None:
        return Placement.replicated(stream.workers)
    axis = checks.axis(op, axis, shape)
    return Placement.even(stream.workers, axis, shape[axis])


def automatic(stream: Stream, shape: Shape, itemsize: int) -> Placement:
    """Split if each worker's share has the executor's `min_shard_bytes`, and otherwise replicated."""
    count = len(stream.workers)
    if not shape or count == 1 or math.prod(shape) * itemsize < count * stream.min_shard_bytes:
        return Placement.replicated(stream.workers)
    return strategy.evenly(stream.workers, shape)


def fresh(stream: Stream, op: str, dtype: str, shape: Shape, placement: Placement, halo: Any) -> Tensor:
    """A tensor for the caller to fill."""
    if checks.integer(op, "halo", halo) < 0 or (halo and placement.axis is None):
        raise UsageError(f"{op}: halo must be 0 or more, and needs an axis to lie along; got {halo}")
    out = memory.fresh(stream, op, dtype, shape, placement)
    out._buffer.halo = int(halo)
    return out


def halo_of(x: Tensor) -> int:
    return 0 if x._spec.placement.axis is None else x._buffer.halo


def shard(stream: Stream, site: str, data: Any, axis: Any, halo: Any, copy: bool) -> Tensor:
    """`Executor.shard`, and with no axis `replicate`."""
    op = op_of(site)
    if (stored := files.find(stream, op, data)) is not None:
        return loaded(stream, site, stored, lambda shape: spread(stream, op, shape, axis), halo)
    if not isinstance(data, Tensor):
        data = checks.host_array(op, data)
    out = fresh(
        stream, op, checks.dtype(op, data.dtype), data.shape, spread(stream, op, data.shape, axis), halo
    )
    if isinstance(data, Tensor):
        transfer.copy(site, out, data)
    else:
        (transfer.upload if copy else transfer.lend)(site, out, data)
    return out


def loaded(
    stream: Stream,
    site: str,
    stored: StoredArray,
    place: Callable[[Shape], Placement] | None = None,
    halo: Any = 0,
    *,
    waits: bool = False,
) -> Tensor:
    """Each worker reads its own part. By default the size decides the placement."""
    op = op_of(site)
    shape, dtype = stored.shape, stored.dtype.name
    if dtype not in DTYPES:
        raise UsageError(f"{op}: {stored.label}: holds {dtype}, and a tensor is one of {', '.join(DTYPES)}")
    placement = place(shape) if place else automatic(stream, shape, DTYPES[dtype].itemsize)
    out = fresh(stream, op, dtype, shape, placement, halo)
    out._buffer.is_reordered = stored.fortran_order
    with stream.lock:
        stream.wait_for_capacity(stream.workers)
        with stream.client.withdrawing():
            tokens = [
                files.submit(site, part, WRITE, partial(stored.load, at)) for part, at in files.parts(out)
            ]
            files.count_once(stream, tokens)
            for path in stored.paths:  # A later write of this path waits for the load.
                Ticket(stream.client, site, path).end_after(tokens)
    if waits or stored.is_writable:  # The caller may change it as soon as this returns.
        for token in tokens:
            token.result()
    return out


def reshard(site: str, x: Tensor, axis: Any, like: Any, halo: Any) -> Tensor:
    op, stream = op_of(site), x._stream
    if like is None:
        placement = spread(stream, op, x.shape, axis)
    elif isinstance(like, Tensor) and like._spec.is_sharded:
        checks.require_usable(stream, site, [like] * (like._stream is not stream))
        other = like._spec.placement
        own = spread(stream, op, x.shape, other.axis if axis is None else axis)
        if other.bounds[-1:] != own.bounds[-1:]:
            raise UsageError(f"{op}: {x!r} cannot be split along axis {own.axis} like {like!r}")
        placement = other.along(own.axis)
    else:
        raise UsageError(f"{op}: like must be a ShardedTensor, got {type(like).__name__}")
    out = fresh(stream, op, x._spec.dtype, x.shape, placement, halo)
    transfer.copy(site, out, x)
    return out


class Duplicate(Copy):
    """The user's copy into a new tensor in the same placement."""

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [(inputs[0].dtype, inputs[0].shape)]

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        return inputs[0].placement


_DUPLICATE = Duplicate(True)


def copy(site: str, x: Tensor) -> Tensor:
    out = bind(site, _DUPLICATE, x).result
    out._buffer.is_reordered = False
    if x._buffer.halo:
        out._buffer.halo = halo_of(x)
    return out


def in_order(site: str, x: Tensor, order: Any, source: Any = None, *, must_copy: bool = False) -> Tensor:
    """`x` if it lies as NumPy's `order=` asks, and otherwise a copy. `x` is new, unless it is its own
    `source`.

    "K" gives C's order, since kernels are fastest where all of their operands have it.
    """
    op = op_of(site)
    order = orders.letter(op, order)
    if order == "F" or (order == "A" and isinstance(source, Tensor) and orders.is_fortran(source)):
        flipped = (*range(x.ndim),)[::-1]
        transposed = x._view(op, views.permuted(x._spec, flipped))
        if transposed._spec.view.is_contiguous and not must_copy:
            return x
        own = copy(site, transposed)
        return own._view(op, views.permuted(own._spec, flipped))
    if must_copy or (order == "C" and not x._spec.view.is_contiguous):
        x = copy(site, x)
    if x is not source:
        is_array = isinstance(source, Tensor | np.ndarray)
        x._buffer.is_reordered = order != "C" and is_array and orders.is_doubtful(source)
    return x


def _divide(x: Tensor) -> None:
    fusion = x._stream.fusion
    if x._buffer.mask.bit_count() > 1 or x._buffer.node is not None:
        fusion.before((x._buffer,))
        x._buffer.divide()


def shards(x: Tensor) -> tuple[Tensor, ...]:
    """A dense tensor for each worker's part, which the user may hold, write and drop by itself."""
    with x._stream.lock:
        x._require_alive("shards")
        buffer, spec = x._value
        is_replicated = spec.placement.kind is Kind.REPLICATED
        if buffer.parts is None or is_replicated:
            _divide(x)
        if is_replicated:
            replicas.expose(x._value)
        return tuple(tensor_of(x._stream, buffer.on(worker), spec.shard(worker)) for worker in spec.layouts)


def from_shards(stream: Stream, site: str, parts: Any, axis: Any) -> Tensor:
    op = op_of(site)
    if not isinstance(parts, Sequence) or not parts:
        raise UsageError(f"{op}: parts must be a list of one tensor or more, got {parts!r:.80}")
    given = [checks.dense(op, f"parts[{at}]", part) for at, part in enumerate(parts)]
    first = given[0]
    axis = None if axis is None else checks.axis(op, axis, first.shape)
    for at, part in enumerate(given):
        same = (
            part.shape
            if axis is None or part.ndim != first.ndim
            else resized(part.shape, axis, first.shape[axis])
        )
        if (part.dtype, same) != (first.dtype, first.shape):
            raise UsageError(
                f"{op}: parts[0] is {first.dtype} {first.shape} and parts[{at}] {part.dtype} {part.shape}; "
                + ("they must agree" if axis is None else f"they may differ only along axis {axis}")
            )
    workers = [part._worker for part in given]
    if len(set(workers)) < len(workers):
        raise UsageError(f"{op}: two parts are on one worker. Join them with tr.concat, or move one with .to")
    if axis is None:
        placement, view = Placement.replicated(workers), None
    else:
        placement = Placement.split(workers, axis, [part.shape[axis] for part in given])
        view = Layout.dense(first._spec.dtype, resized(first.shape, axis, placement.bounds[-1]))
    spec = Spec.of(placement, [part._spec.view for part in given], view)
    with stream.lock:
        checks.require_usable(stream, site, given)
        for part in given:
            _divide(part)
        leaves = {part._worker: part._buffer.on(part._worker) for part in given}
        whole = tensor_of(stream, Buffer.joined(leaves) if len(leaves) > 1 else leaves[workers[0]], spec)
        if axis is None:
            replicas.declare(stream, whole._value)
    return whole
