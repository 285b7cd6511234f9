"""Putting a tensor on the workers, moving it between layouts, and bringing it home."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay._arrays import library
from tensorrelay._arrays.axes import axis_of
from tensorrelay._core import replicas, views
from tensorrelay._core.driver import Driver
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, collectives, joins, memory, transfer
from tensorrelay._sharded import halo
from tensorrelay._sharded.align import overwriting, overwritten, undivided
from tensorrelay._sharded.split import Split, along
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, resized
from tensorrelay_workers.protocol.payload import INLINE_BYTES

Tensor = DenseTensor | ShardedTensor


def spread(driver: Driver, op: str, shape: Shape, axis: Any) -> tuple[int | None, Split]:
    """The layout over all workers: even along an axis, or with None replicated."""
    workers = tuple(range(len(driver.lanes)))
    if axis is None:
        return None, Split(workers)
    axis = axis_of(op, axis, shape)
    return axis, Split.even(shape[axis], workers)


def built(
    shape: Shape, axis: int | None, split: Split, make: Callable[[int, Shape, int], DenseTensor]
) -> ShardedTensor:
    """`make` is given each shard's worker, its shape and its first position."""
    if axis is None:
        return ShardedTensor([make(worker, shape, 0) for worker in split.workers], None)
    pairs = zip(split.workers, split.spans, strict=True)
    shards = [make(worker, resized(shape, axis, stop - start), start) for worker, (start, stop) in pairs]
    return ShardedTensor(shards, axis)


def blank(
    driver: Driver, site: str, dtype: str, shape: Shape, axis: int | None, split: Split, width: Any = 0
) -> ShardedTensor:
    """A tensor for the caller to fill. It may leave the empty shards alone."""
    op = op_of(site)
    views.require_sane(op, shape, dtype)
    if checks.integer(op, "halo", width) < 0 or (width and axis is None):
        raise UsageError(f"{op}: halo must be 0 or more, and needs an axis to lie along; got {width}")

    def make(worker: int, part: Shape, _: int) -> DenseTensor:
        if all(part) and not width:
            return library.blank(driver, site, worker, dtype, part)
        return memory.create(driver, site, None, part, dtype, worker)

    if axis is None or not width:
        return built(shape, axis, split, make)
    reach = halo.reach(split, width)
    padded = [
        make(worker, resized(shape, axis, last - first), 0)
        for worker, (first, last) in zip(split.workers, reach, strict=True)
    ]
    margins = halo.Margins(halo.Halo(padded, axis, split, width), tuple(padded), 0)
    return ShardedTensor(margins.cut(axis, split) or (), axis, margins)


def shard(driver: Driver, site: str, data: Any, axis: Any, width: Any, copy: bool = True) -> Any:
    """`Executor.shard`, and with no axis `replicate`."""
    op = op_of(site)
    if isinstance(data, str | os.PathLike):
        from tensorrelay._sharded import files  # It is written in terms of this module.

        return files.load(driver, site, data, axis, width)
    if (scipy := sys.modules.get("scipy.sparse")) is not None and scipy.issparse(data):
        from tensorrelay._sharded import sparse

        if axis != 0 or width:
            raise UsageError(f"{op}: a sparse matrix is split by rows, with no halo. Use ex.shard(matrix)")
        return sparse.shard(driver, site, data)
    if not isinstance(data, Tensor):
        data = checks.host_array(op, data)
    out = blank(driver, site, data.dtype.name, data.shape, *spread(driver, op, data.shape, axis), width)
    if isinstance(data, Tensor):
        transfer_into(site, out, data, ())
    else:
        _upload(site, out, data, (), copy=copy)
    return out


def tensor(like: ShardedTensor, site: str, value: Any) -> Any:
    """A tensor as it is, or host data replicated."""
    if isinstance(value, Tensor):
        return value
    return shard(like._driver, site, checks.host_array(op_of(site), value), None, 0)


def from_shards(driver: Driver, site: str, parts: Any, axis: Any) -> ShardedTensor:
    op = op_of(site)
    if not isinstance(parts, Sequence) or not parts:
        raise UsageError(f"{op}: parts must be a list of one tensor or more, got {parts!r:.80}")
    shards = [checks.tensor(op, f"parts[{at}]", part) for at, part in enumerate(parts)]
    first = shards[0]
    axis = None if axis is None else axis_of(op, axis, first.shape)
    for at, part in enumerate(shards):
        driver.check(site, part.worker, (part,))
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
    if len({part.worker for part in shards}) < len(shards):
        raise UsageError(f"{op}: two parts are on one worker. Join them with tr.concat, or move one with .to")
    if axis is None:
        with driver.lock:
            replicas.declare(shards)
    return ShardedTensor(shards, axis)


def reshard(site: str, x: ShardedTensor, axis: Any, like: Any, width: Any) -> ShardedTensor:
    op = op_of(site)
    if like is not None and not isinstance(like, ShardedTensor):
        raise UsageError(f"{op}: like must be a ShardedTensor, got {type(like).__name__}")
    axis, split = spread(x._driver, op, x.shape, like.axis if like is not None and axis is None else axis)
    if like is not None:
        if like._split.bounds[-1:] != split.bounds[-1:]:
            raise UsageError(f"{op}: {x!r} cannot be split along axis {axis} like {like!r}")
        split = like._split
    return moved(site, x, axis, split, width)


def moved(site: str, x: ShardedTensor, axis: int | None, split: Split, width: Any = 0) -> ShardedTensor:
    """A copy with this layout."""
    out = blank(x._driver, site, x.dtype.name, x.shape, axis, split, width)
    transfer_into(site, out, x, ())
    return out


def blank_like(site: str, x: ShardedTensor, dtype: str) -> ShardedTensor:
    x._shards[0]._require_alive(op_of(site))
    width = x._margins.halo.width if x._margins else 0
    return blank(x._driver, site, dtype, x.shape, x.axis, x._split, width)


def copy(site: str, x: ShardedTensor) -> ShardedTensor:
    out = blank_like(site, x, x.dtype.name)
    transfer_into(site, out, x, ())
    return out


def gather(site: str, x: ShardedTensor, worker: Any) -> DenseTensor:
    split = Split((checks.worker(x._driver, op_of(site), worker),))
    return moved(site, x, None, split)._shards[0]


def memcpy(driver: Driver, site: str, dst: Any, src: Any, after: Any) -> Token[None]:
    dst = (
        dst if isinstance(dst, ShardedTensor) else ShardedTensor([checks.tensor("memcpy", "dst", dst)], None)
    )
    src = src if isinstance(src, Tensor) else checks.host_array("memcpy", src)
    memory.require_alike(dst, src)
    driver.check(site, dst._shards[0].worker, dst._shards[:1])
    return _overwrite(site, dst, src, after)


@overwriting
def _overwrite(site: str, dst: ShardedTensor, src: Any, after: Any) -> Token[None]:
    token = (transfer_into if isinstance(src, Tensor) else _upload)(site, dst, src, after)
    overwritten(dst)
    return token


def _upload(
    site: str, dst: ShardedTensor, host: NDArray[Any], after: Any, *, copy: bool = True
) -> Token[None]:
    driver, upload = dst._driver, transfer.upload if copy else transfer.lend
    if dst.axis is None and host.nbytes > INLINE_BYTES:
        upload(driver, site, dst._shards[0], host, after)
        return collectives.broadcast(driver, site, dst._shards, 0, ())
    after = driver.dependencies(site, after)
    tokens = [upload(driver, site, part, host[box], after) for part, box in _boxes(dst)]
    return joins.together(driver, site, tokens)


def _boxes(x: ShardedTensor) -> list[tuple[DenseTensor, Any]]:
    """Each shard, with the key of what it holds."""
    if x.axis is None:
        return [(part, ...) for part in x._shards]
    return [(part, along(x.axis, *span)) for part, span in zip(x._shards, x._split.spans, strict=True)]


@overwriting
def transfer_into(site: str, dst: ShardedTensor, src: Any, after: Any) -> Token[None]:
    """Copies between any two layouts, from worker to worker."""
    driver = dst._driver
    src = ShardedTensor([src], None) if isinstance(src, DenseTensor) else src
    after = driver.dependencies(site, after)
    if dst.axis is None and len(dst._shards) > 1 and dst.size:
        if src.axis is not None and sorted(src._split.workers) == sorted(dst._split.workers):
            outputs = [dst._on(worker) for worker in src._split.workers]
            return collectives.all_gather(driver, site, outputs, src._shards, src.axis, after)
        if src.axis is not None or not set(dst._split.workers) <= set(src._split.workers):
            root = next(
                (at for at, worker in enumerate(dst._split.workers) if worker in src._split.workers), 0
            )
            transfer_into(site, ShardedTensor(dst._shards[root : root + 1], None), src, after)
            return collectives.broadcast(driver, site, dst._shards, root, ())
    pairs = moves(dst, src)
    if all(to.worker == of.worker for to, of in pairs):
        tokens = [transfer.copy(driver, site, *pair, after) for pair in pairs]
        return joins.together(driver, site, tokens) if tokens else joins.wait(driver, site, after)
    return collectives.exchange(driver, site, pairs, after, filled=dst._shards)


def moves(dst: ShardedTensor, src: ShardedTensor) -> list[tuple[DenseTensor, DenseTensor]]:
    """The pairs of views, target first, that copy one tensor to another."""
    pairs = []
    for target, box in _boxes(dst):
        if src.axis is None:
            local = src._on(target.worker)
            pairs.append((target, (src._shards[0] if local is None else local)[box]))
            continue
        first, last = (box[-1].start, box[-1].stop) if dst.axis == src.axis else (0, src.shape[src.axis])
        for source, (start, stop) in zip(src._shards, src._split.spans, strict=True):
            low, high = max(first, start), min(last, stop)
            if low < high:
                piece = (
                    source[along(src.axis, low - start, high - start)]
                    if dst.axis == src.axis
                    else source[box]
                )
                pairs.append((target[along(src.axis, low - first, high - first)], piece))
    return [pair for pair in pairs if pair[0].size]


@overwriting
def memset(site: str, x: ShardedTensor, value: Any, after: Any) -> Token[None]:
    driver = x._driver
    after = driver.dependencies(site, after)
    tokens = [memory.memset(driver, site, part, value, after) for part in x._shards]
    overwritten(x)
    return joins.together(driver, site, tokens)


@overwriting
def recover(site: str, x: ShardedTensor, after: Any) -> Token[None]:
    """An op may have failed on only some copies of a replicated tensor, so all take the first's values."""
    driver = x._driver
    after = driver.dependencies(site, after)
    tokens = [memory.recover(driver, site, part, after) for part in x._shards]
    if x.axis is None and len(x._shards) > 1 and not any(part._buffer.lane.lost for part in x._shards):
        parts = next((group.parts for group in replicas.groups_of(replicas.views(x._shards))), {})
        wholes = (
            DenseTensor(part._buffer, parts.get(part._buffer) or part._layout.whole) for part in x._shards
        )
        tokens.append(collectives.broadcast(driver, site, [*wholes]))
    return joins.together(driver, site, tokens)


@undivided
def read(site: str, x: ShardedTensor, after: Any) -> Token[NDArray[Any]]:
    driver = x._driver
    if x.axis is None:
        return transfer.read(driver, site, x._shards[0], after)
    after, axis = driver.dependencies(site, after), x.axis

    with driver.turn(site):
        parts = [transfer.read(driver, site, part, after) for part in x._shards]
        return joins.assembled(driver, site, parts, lambda arrays: np.concatenate(arrays, axis))


def destroy(site: str, x: ShardedTensor, after: Any) -> Token[None]:
    """Not undivided: a destroy under the driver's lock is taken for a finaliser's."""
    driver = x._driver
    after = driver.dependencies(site, after)
    tokens = [memory.destroy(driver, site, part, after) for part in x._shards]
    x._margins = None
    return joins.together(driver, site, tokens)
