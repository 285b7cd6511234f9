"""Inputs that overlap an op's output are copied aside first, which gives NumPy's answer."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature


def overlaps(first: Operand, second: Operand) -> bool:
    return Region(first.alias, first.layout).overlaps(Region(second.alias, second.layout))


def coincides(first: Operand, second: Operand) -> bool:
    return Region(first.alias, first.layout).coincides(Region(second.alias, second.layout))


def with_staging(
    backend: Backend,
    signature: Signature,
    prepare: Callable[[Signature], Plan],
    *,
    in_place: Collection[str] = (),
) -> Plan:
    """The plan of `prepare`, which is given a signature in which no input overlaps an output.

    An input whose role is in `in_place` is left where it is if it coincides with the output. A staged
    input keeps its dtype, its shape, its zero strides and the order of its dims in memory.
    """
    operands = list(signature.operands)
    outputs = [operand for operand in operands if operand.access & WRITE]
    copies: dict[int, tuple[Plan, int]] = {}
    for at, operand in enumerate(signature.operands):
        if operand.access & WRITE or not any(
            overlaps(operand, output) and not (operand.role in in_place and coincides(operand, output))
            for output in outputs
        ):
            continue
        distinct, packed = _packed(operand.layout)
        copy = Signature("copy", (Operand("src", READ, 0, distinct), Operand("dst", WRITE, 1, packed)), {})
        copies[at] = backend.prepare(copy), packed.nbytes
        operands[at] = operand._replace(layout=packed.broadcast_to(operand.layout.shape))
    if not copies:
        return prepare(signature)

    buffers = [-1 - at if at in copies else operand.alias for at, operand in enumerate(operands)]
    moved = (each._replace(alias=buffers.index(buffers[at])) for at, each in enumerate(operands))
    main = prepare(signature._replace(operands=tuple(moved)))

    def join(run: Launch, *stagers: Launch) -> Launch:
        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            staged = list(blocks)
            with ExitStack() as temporaries:
                for (at, (_, nbytes)), stage in zip(copies.items(), stagers, strict=True):
                    staged[at] = temporaries.enter_context(backend.scratch(nbytes))
                    stage((blocks[at], staged[at]), ())
                run(staged, scalars)

        return launch

    return joined([main, *(plan for plan, _ in copies.values())], join)


def joined(plans: Sequence[Plan], join: Callable[..., Launch]) -> Plan:
    """One plan with the kernels of several. `join` is given the launch of each, and adds only scratch."""
    kernels = tuple(dict.fromkeys(kernel for plan in plans for kernel in plan.kernels))

    def bind(programs: Sequence[Any]) -> Launch:
        loaded = dict(zip(kernels, programs, strict=True))
        return join(*(plan.bind([loaded[kernel] for kernel in plan.kernels]) for plan in plans))

    return Plan(kernels, bind, recordable=all(plan.recordable for plan in plans))


def _packed(layout: Layout) -> tuple[Layout, Layout]:
    """A layout without its broadcast repeats, and one for the same elements in a buffer of their own."""
    shape = tuple(
        extent if stride else 1 for extent, stride in zip(layout.shape, layout.strides, strict=True)
    )
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(layout.strides[axis]), -axis)):
        strides[axis] = step
        step *= shape[axis]
    return layout._replace(shape=shape), Layout(layout.dtype, shape, tuple(strides), 0, math.prod(shape))
