"""A user's function on each worker's part of split tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrelay._ir import layouts, strategy
from tensorrelay._ir.placement import Kind, Placement
from tensorrelay._ops import bind, checks, files, memory, placing
from tensorrelay._ops.call import call, create_object
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol import parts
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, resized

_OP = "map_shards"

Arguments = dict[int, tuple[Any, ...]]
"""For each worker that runs the function."""


def map_shards(stream: Stream, site: str, fn: Any, args: tuple[Any, ...], shape: Any, dtype: Any) -> Tensor:
    """Without a `shape` it blocks."""
    if not callable(fn):
        raise UsageError(f"{_OP}: expected a function first, got {type(fn).__name__}")
    tensors: dict[int, Tensor] = {}
    _replaced(args, lambda x: tensors.setdefault(id(x), x))
    if not tensors:
        raise UsageError(f"{_OP}: needs a tensor among its arguments. Split an array with ex.shard")
    stream.refuse_in_capture(site, "a graph cannot run Python. Call it outside")
    checks.require_usable(stream, site, [*tensors.values()])
    name = None if dtype is None else checks.dtype(_OP, dtype)
    lead = min(tensors.values(), key=lambda x: (x._spec.placement.axis is None, x._spec.is_sharded))
    placement = lead._spec.placement
    if placement.axis is None:
        placement = Placement.on(lead._worker, placement.kind if placement.is_dense else Kind.FLOATING)
    if shape is not None:
        shape = layouts.extents(_OP, shape)
        declared = _declared(lead, placement, shape)

    own = {key: _parts(site, x, lead, placement) for key, x in tensors.items()}
    busy = [worker for worker, length in zip(placement.workers, placement.lengths, strict=False) if length]
    arguments = {
        worker: _replaced(args, lambda x: own[id(x)][worker])  # noqa: B023
        for worker in busy or placement.workers[:1]
    }
    if shape is None:
        out = _discovered(stream, site, fn, arguments, placement, name)
    else:
        out = memory.zeros(stream, site, name or lead._spec.dtype, shape, declared, ())
        _fill(
            site,
            out,
            parts.stored,
            {worker: (name is not None, fn, *each) for worker, each in arguments.items()},
        )
    is_replicated = lead._spec.placement.kind is Kind.REPLICATED
    return memory.copied(site, out, lead._spec.placement) if is_replicated else out


def _replaced(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """With each tensor changed, inside lists, tuples and dicts too."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, change) for each in value)
    return {key: _replaced(each, change) for key, each in value.items()} if type(value) is dict else value


def _parts(site: str, x: Tensor, lead: Tensor, placement: Placement) -> dict[int, Tensor]:
    """What each worker gets of a tensor: the positions that it has of `lead`, or all if `x` is not split."""
    spec, wanted = x._spec, placement.along(None)
    if spec.placement.axis is not None:
        assert placement.axis is not None
        length, axes = placement.bounds[-1], (placement.axis, spec.placement.axis)
        fitting = [axis for axis in axes if x.shape[axis : axis + 1] == (length,)]
        if not fitting:
            raise UsageError(
                f"{_OP}: {x!r} cannot be split like {lead!r}. To pass it whole, use .reshard(None)"
            )
        wanted = placement.along(fitting[0] if x.ndim == lead.ndim else fitting[-1])
    if strategy.local_view(spec, wanted) is None or (wanted.axis is not None and spec.placement != wanted):
        if wanted.axis is None and spec.nbytes > bind.LARGE_BYTES:
            bind.warn_of_gather(x._stream, site, spec.nbytes)
        x = memory.copied(site, x, wanted)
    elif spec.placement.kind is Kind.REPLICATED:
        # The function could write its copy, so the copies are watched as they are after a call.
        return {part._worker: part for part in placing.shards(x)}
    return {part._worker: part for part, _ in files.parts(x)}


def _joining_axis(placement: Placement, shape: Shape) -> int:
    assert placement.axis is not None
    return min(placement.axis, max(len(shape) - 1, 0))


def _declared(lead: Tensor, placement: Placement, shape: Shape) -> Placement:
    if placement.axis is None:
        return placement
    axis = _joining_axis(placement, shape)
    if shape[axis : axis + 1] != placement.bounds[-1:]:
        raise UsageError(
            f"{_OP}: shape {shape} cannot be split along axis {axis} like {lead!r}. shape= is that of the "
            "whole result; leave it out if fn changes the length of the split axis"
        )
    return placement.along(axis)


def _discovered(
    stream: Stream, site: str, fn: Any, arguments: Arguments, placement: Placement, dtype: str | None
) -> Tensor:
    """The workers keep their results, and say what those are like."""
    results, tokens = {}, []
    with stream.lock:
        stream.wait_for_capacity(arguments)
        for worker, each in arguments.items():
            results[worker] = create_object(stream, site, parts.kept, (fn, *each), None, worker, ())
            tokens.append(results[worker].token)
        questions = [
            call(stream, site, parts.outline, [each], None, (), None, ()) for each in results.values()
        ]
        files.count_once(stream, tokens)
    dtypes, shapes = zip(*(question.result() for question in questions), strict=True)
    shape = shapes[0]
    if placement.axis is not None:
        axis = _joining_axis(placement, shape)
        if len({(len(each), resized(each, axis, 0)) for each in shapes}) > 1:
            raise UsageError(
                f"{_OP}: fn gave the shapes {', '.join(map(str, shapes))}; "
                f"they may differ only along axis {axis}"
            )
        lengths = {worker: (each or (1,))[axis] for worker, each in zip(results, shapes, strict=True)}
        placement = Placement.split(placement.workers, axis, [lengths.get(at, 0) for at in placement.workers])
        shape = resized(shape, axis, placement.bounds[-1])
    common = dtype or checks.dtype(_OP, np.result_type(*(checks.dtype(_OP, each).numpy for each in dtypes)))
    out = memory.zeros(stream, site, common, shape, placement, ())
    _fill(site, out, parts.fill, {worker: (each,) for worker, each in results.items()})
    return out


def _fill(site: str, out: Tensor, function: Callable[..., None], arguments: Arguments) -> None:
    """Calls it with each worker's part of `out` and its arguments. The other workers' parts are empty."""
    stream = out._stream
    with stream.lock:
        stream.wait_for_capacity(out._spec.layouts)
        with stream.client.withdrawing():
            tokens = [
                call(stream, site, function, (part, *arguments[part._worker]), None, [part], None, ())
                for part, _ in files.parts(out)
                if part._worker in arguments
            ]
            files.count_once(stream, tokens)
