"""Lines an op's operands up worker by worker. Only a halo's worth moves: what does not fit is an error."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from tensorrelay import _sharded
from tensorrelay._core import replicas
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks, collectives, memory
from tensorrelay._ops.replicas import require_equal as require_equal_copies
from tensorrelay._sharded.split import Split, along, misfit
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.errors import UsageError

if TYPE_CHECKING:
    import tensorrelay._sharded.placing  # noqa: F401

Operand = tuple[Any, int | None]
"""A value, and its axis that runs along the op's split one. With None, each worker needs all of it."""

_Tensor = TypeVar("_Tensor")
_Op = TypeVar("_Op", bound=Callable[..., Any])


def undivided(function: _Op, *, target: int | None = None, unread: int | None = None) -> _Op:
    """Makes an op of many calls one step in the program's order, or two threads could make replicas differ.

    The op's first argument is its site. Among the others, `target` is the position of the tensor that it
    writes, and `unread` that of one whose values it does not use, so that its copies may differ.
    """

    @functools.wraps(function)
    def run(site: str, *args: Any, **kwargs: Any) -> Any:
        tensors = _sharded_among([*args, *kwargs.values()])
        driver = tensors[0]._driver
        for shard in (shard for tensor in tensors for shard in tensor._shards):
            if shard._ended or shard._buffer.driver is not driver:
                driver.check(site, shard.worker, (shard,))

        def step() -> Any:
            for tensor in (
                tensors if unread is None else _sharded_among([*args[:unread], *args[unread + 1 :]])
            ):
                require_equal(site, tensor)
            if target is None or not isinstance(args[target], ShardedTensor):
                return function(site, *args, **kwargs)
            return _writing(site, args[target], lambda: function(site, *args, **kwargs))

        return driver.as_one(range(len(driver.lanes)), step)

    return cast(_Op, run)


def overwriting(function: _Op) -> _Op:
    """`undivided`, for an op that writes its first tensor without reading it."""
    return undivided(function, target=0, unread=0)


def _writing(site: str, x: ShardedTensor, op: Callable[[], Any]) -> Any:
    groups = replicas.groups_of(replicas.views(x._shards)) if x._axis is None else []
    equal = [group for group in groups if len(group.parts) == len(x._shards) and not group.current]
    try:
        result = op()
    except (KeyboardInterrupt, SystemExit):
        # Some shards may have been written and others not.
        for shard in x._shards:
            memory.poison(x._driver, site, shard)
        raise
    for group in equal:
        group.current.written.clear()
    return result


def require_equal(site: str, x: ShardedTensor) -> None:
    if x._axis is None and len(x._shards) > 1 and (x._shards[0]._buffer.replicas or x._driver.captures):
        with x._driver.lock:
            require_equal_copies(site, replicas.views(x._shards))


def overwritten(x: ShardedTensor) -> None:
    """Every element of `x` has been written."""
    if x._axis is None:
        replicas.overwritten(x._shards)


def agreed(site: str, x: _Tensor, *, unordered: bool = False) -> _Tensor:
    """A result whose last bits depend on the device. If its copies could differ, all take the first's values.

    `unordered` says that a GPU computes it in no fixed order, so that two of one kind may differ too.
    """
    if isinstance(x, ShardedTensor) and x._axis is None and x.size:
        crew, workers = x._driver.crew, x._split.workers
        on_gpus = len(workers) > 1 and crew.infos[workers[0]].device == "cuda"
        if (unordered and on_gpus) or not crew.round_alike(workers):
            with unprotected(x._shards):
                collectives.broadcast(x._driver, site, x._shards)
    return x


@contextmanager
def unprotected(results: Sequence[DenseTensor]) -> Iterator[None]:
    """Lets an op finish its own results in place, although they are computed from elements."""
    elements = [result._buffer for result in results if result._is_element]
    for buffer in elements:
        buffer.is_element = False
    yield
    for buffer in elements:
        buffer.is_element = True


def _sharded_among(args: Sequence[Any]) -> list[ShardedTensor]:
    """Among the arguments, and the items of those that are sequences of tensors or keys."""
    items = (item for each in args for item in (each if isinstance(each, list | tuple) else (each,)))
    return [item for item in items if isinstance(item, ShardedTensor)]


def is_split(value: Any) -> bool:
    return isinstance(value, ShardedTensor) and value._axis is not None


def hosted(op: str, value: Any) -> Any:
    """A list as a host array, so that it has a shape."""
    return checks.host_array(op, value) if isinstance(value, list | tuple | range) else value


def shape_of(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def broadcast_axis(value: Any, shape: Sequence[int], axis: int | None) -> int | None:
    """The value's axis that runs along `axis` of a shape that it broadcasts to, unless it repeats there."""
    own = shape_of(value)
    if axis is None or (at := axis - len(shape) + len(own)) < 0 or own[at] != shape[axis]:
        return None
    return at


def slack_of(values: Sequence[Any]) -> int:
    return max([value._slack for value in values if isinstance(value, ShardedTensor)], default=0)


def line_up(
    site: str, operands: Sequence[Operand], target: ShardedTensor | None = None
) -> list[tuple[Any, ...]]:
    """Each worker's part of every operand, in order along the split. A `target`'s split is the op's.

    Slices of a tensor with a halo are cut as the middle one is, so that a stencil is one kernel. What is
    computed from them may thus lie a halo's width off its target, and is then copied into place.
    """
    if (rows := _as_they_lie(operands)) is not None:
        return rows
    op = op_of(site)
    split_ones = []
    for value, axis in operands:
        if isinstance(value, DenseTensor):
            raise UsageError(
                f"{op}: {value!r} is on one worker only. Pass ex.replicate(tensor) or ex.shard(tensor)"
            )
        if is_split(value):
            if value._axis != axis:
                need = "every worker needs all of it" if axis is None else f"this op splits its axis {axis}"
                raise misfit(op, value, need, f"{axis}")
            split_ones.append(value)

    if target is not None:
        split = target._split
    elif split_ones:
        choices = [each._margins.centred(each.shape[each._axis]) for each in split_ones if each._margins]
        choices += [each._split for each in split_ones]
        fitting = (each for each in choices if all(_cut(value, each) for value in split_ones))
        near = (each for each in choices if all(_is_near(value, each, split_ones) for value in split_ones))
        split = next(fitting, None) or next(near, split_ones[0]._split)
    else:
        copies = [value._split for value, _ in operands if isinstance(value, ShardedTensor)]
        split = min(copies, key=lambda each: len(each.workers))
    columns = [_parts(site, value, axis, split, split_ones) for value, axis in operands]
    for value in split_ones:
        if value._margins is not None and value._split != split:
            value._margins.halo.refresh(site)
    return list(zip(*columns, strict=True))


def _as_they_lie(operands: Sequence[Operand]) -> list[tuple[Any, ...]] | None:
    """The commonest case, and a cheap one: numbers, and tensors whose shards fit with no cutting."""
    workers: tuple[int, ...] = ()
    bounds: tuple[int, ...] = ()
    columns: list[Iterable[Any]] = []
    for value, axis in operands:
        if type(value) is int or type(value) is float:
            columns.append(itertools.repeat(value))
            continue
        if type(value) is not ShardedTensor or value._margins is not None or value._axis != axis:
            return None
        workers = workers or value._split.workers
        bounds = bounds or value._split.bounds
        if value._split.workers != workers or value._split.bounds not in (bounds, ()):
            return None
        columns.append(value._shards)
    return list(zip(*columns, strict=False)) if workers else None


def _cut(value: ShardedTensor, split: Split) -> Sequence[DenseTensor] | None:
    assert value._axis is not None
    if value._split == split:
        return value._shards
    return value._margins and value._margins.cut(value._axis, split)


def _is_near(value: ShardedTensor, split: Split, operands: Sequence[ShardedTensor]) -> bool:
    own, slack = value._split, slack_of(operands)
    return own.workers == split.workers and all(
        abs(one - other) <= slack for one, other in zip(own.bounds, split.bounds, strict=True)
    )


def _parts(
    site: str, value: Any, axis: int | None, split: Split, split_ones: Sequence[ShardedTensor]
) -> Sequence[Any]:
    op = op_of(site)
    if is_split(value):
        if (pieces := _cut(value, split)) is not None:
            return pieces
        if _is_near(value, split, split_ones):
            return _sharded.placing.moved(site, value, axis, split)._shards
        raise misfit(
            op,
            value,
            f"the op is split at {split.bounds} on workers {split.workers}; a stencil needs a tensor "
            "made with a wide enough halo=",
            f"{axis}, like=other",
        )
    wholes = [value] * len(split.workers)
    if isinstance(value, ShardedTensor):
        wholes = [value._on(worker) for worker in split.workers]
        if any(whole is None for whole in wholes):
            raise misfit(op, value, f"the op runs on workers {split.workers}", "None")
    if axis is None or not split.bounds or not isinstance(value, ShardedTensor | np.ndarray):
        return wholes
    return [whole[along(axis, *span)] for whole, span in zip(wholes, split.spans, strict=True)]
