"""Sharding rules, and the choice of the placement that moves the fewest bytes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tensorrelay._ir.placement import Kind, Placement, common, volume, within
from tensorrelay._ir.spec import Spec
from tensorrelay_workers.protocol.layout import Box, Shape

OUTGROWN_SIZE = 1 << 17
"""Elements for each worker."""

Axes: TypeAlias = tuple[int | None, ...]
"""For each axis of an input, the output's axis that it runs along, or None if all of it is needed."""


class Rule(NamedTuple):
    """Says which elements of each input a box of the output depends on."""

    inputs: tuple[Axes, ...]
    whole: Shape = ()
    """The output's axes that cannot be cut."""

    @classmethod
    def of(
        cls,
        inputs: Sequence[Spec],
        shape: Shape,
        axes: Iterable[Iterable[int | None]],
        whole: Iterable[int] = (),
    ) -> "Rule":
        """An axis that is broadcast, or that runs along one of `whole`, counts as needed whole."""
        uncut = tuple(whole)
        rows = (
            tuple(
                None if at is None or at in uncut or extent != shape[at] else at
                for at, extent in zip(row, spec.shape, strict=True)
            )
            for spec, row in zip(inputs, axes, strict=True)
        )
        return cls(tuple(rows), uncut)

    @classmethod
    def broadcasting(cls, inputs: Sequence[Spec], shape: Shape, whole: Iterable[int] = ()) -> "Rule":
        """The inputs line up with the output's last axes, as in NumPy."""
        return cls.of(inputs, shape, (range(len(shape) - len(x.shape), len(shape)) for x in inputs), whole)

    @classmethod
    def uncut(cls, inputs: Sequence[Spec], shape: Shape) -> "Rule":
        return cls.of(inputs, shape, ([None] * len(spec.shape) for spec in inputs), range(len(shape)))


class Apart(Exception):
    """Two operands are dense tensors that the user placed on different workers."""

    def __init__(self, position: int, worker: int) -> None:
        self.position = position
        self.worker = worker


def require_together(specs: Sequence[Spec]) -> None:
    pinned = [
        (at, spec.placement.workers[0]) for at, spec in enumerate(specs) if spec.placement.kind is Kind.PINNED
    ]
    for at, worker in pinned:
        if worker != pinned[0][1]:
            raise Apart(at, pinned[0][1])


def needed(spec: Spec, axes: Axes, box: Box) -> Box:
    """The part of an input that a box of the output depends on."""
    return tuple((0, extent) if at is None else box[at] for at, extent in zip(axes, spec.shape, strict=True))


def projected(placement: Placement, axes: Axes) -> Placement:
    """How an input lies when each worker has just what it needs for its part of the output."""
    return placement.along(axes.index(placement.axis) if placement.axis in axes else None)


def local_view(spec: Spec, placement: Placement) -> Spec | None:
    """The same tensor seen in another placement, if each of those workers has its elements already."""
    if spec.placement[1:] == placement[1:]:
        return spec
    held, parts = spec.boxes, []
    for worker, box in placement.boxes(spec.shape).items():
        if worker not in held or volume(common(box, held[worker])) < volume(box):
            return None
        parts.append(spec.layouts[worker].cut(within(box, held[worker])))
    return Spec.of(placement, parts, spec.view)


def missing(spec: Spec, placement: Placement) -> int:
    """The bytes that would have to travel for the tensor to have that placement."""
    held = spec.boxes
    return spec.dtype.itemsize * sum(
        volume(box) - (volume(common(box, held[worker])) if worker in held else 0)
        for worker, box in placement.boxes(spec.shape).items()
    )


def cost(inputs: Sequence[Spec], rule: Rule, placement: Placement) -> int:
    return sum(
        missing(spec, projected(placement, axes)) for spec, axes in zip(inputs, rule.inputs, strict=True)
    )


def gathered(inputs: Sequence[Spec], rule: Rule, placement: Placement) -> int:
    """The bytes of the largest input that a worker needs whole and does not have."""
    pairs = ((spec, projected(placement, axes)) for spec, axes in zip(inputs, rule.inputs, strict=True))
    return max((spec.nbytes for spec, to in pairs if to.axis is None and missing(spec, to)), default=0)


def piled(inputs: Sequence[Spec], result: Spec) -> int:
    """The bytes of a new result that lies beside rows of a split tensor, if it outgrows their shards."""
    rows = [spec.view.capacity for spec in inputs if spec.placement.kind is Kind.FLOATING]
    return (
        result.nbytes if result.placement.kind is Kind.FLOATING and result.size > max(rows, default=0) else 0
    )


def evenly(workers: Sequence[int], shape: Shape) -> Placement:
    """Along the first axis that shares out fairly, or else the longest."""
    count = len(workers)
    fair = (at for at, extent in enumerate(shape) if extent % count == 0 or extent >= 4 * count)
    axis = next((at for at in fair if shape[at]), shape.index(max(shape)))
    return Placement.even(workers, axis, shape[axis])


def outgrown(inputs: Sequence[Spec], placement: Placement, shape: Shape) -> Placement:
    """A large result of small replicated operands, such as their outer product, is split."""
    size, workers = math.prod(shape), placement.workers
    if placement.kind is not Kind.REPLICATED or len(workers) == 1 or size < OUTGROWN_SIZE * len(workers):
        return placement
    return placement if any(size < 4 * spec.size for spec in inputs) else evenly(workers, shape)


def choose(inputs: Sequence[Spec], rule: Rule, shape: Shape) -> Placement:
    """The placement of a new result. It is split if an input is, unless a dense one is far cheaper."""
    splits: list[Placement] = []
    for spec, axes in zip(inputs, rule.inputs, strict=True):
        if (axis := spec.placement.axis) is not None and axes[axis] is not None:
            splits.append(spec.placement.along(axes[axis]))
        elif axis is not None and spec.shape[axis] > 1:
            others = sorted(
                (at for at in axes if at is not None and shape[at] > 1), key=lambda at: -shape[at]
            )
            splits += (Placement.even(spec.placement.workers, at, shape[at]) for at in others)
    dense = [spec.placement for spec in inputs if spec.placement.kind is Kind.PINNED]
    dense = dense or [spec.placement for spec in inputs if spec.placement.kind is Kind.FLOATING]
    if splits:
        # A dense result must be no larger than a tensor that its worker holds already.
        size = volume(tuple((0, extent) for extent in shape))
        choices = splits + [
            spec.placement for spec in inputs if spec.placement in dense and spec.size >= size
        ]
    else:
        choices = dense or [spec.placement.along(None) for spec in inputs]
    if len(choices := list(dict.fromkeys(choices))) == 1:
        return choices[0]
    return min(choices, key=lambda each: cost(inputs, rule, each) * (4 if splits and each.is_dense else 1))
