"""The primitives that the passes themselves need: copies, fills and fused kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import program as programs
from tensorrelay._ir.layouts import broadcast_shapes
from tensorrelay._ir.primitive import Kernel, Primitive, Rounding, Use
from tensorrelay._ir.program import Program
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE


class Elementwise(Primitive):
    """Each element of the output depends on that element of the inputs, which broadcast."""

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        return Rule.broadcasting(inputs, shape)


class Copy(Elementwise):
    """Between tensors of one shape and dtype."""

    copies = True
    is_users: bool = False
    """Whether it is the user's own copy, whose kernel the user may replace."""

    def lower(self, worker: int, *operands: Region) -> Kernel:
        src, dst = operands
        builtin = ("memcpy", "memcpy", dst.layout.dtype) if self.is_users else None
        return Kernel("copy", [("src", READ, src), ("dst", WRITE, dst)], {}, builtin)


class Fill(Elementwise):
    """Its scalar is what `bits_of` gives."""

    is_users: bool = False

    def lower(self, worker: int, *operands: Region) -> Kernel:
        (dst,) = operands
        return Kernel(
            "fill",
            [("dst", WRITE, dst)],
            {},
            ("memset", "memset", dst.layout.dtype) if self.is_users else None,
        )


def bits_of(number: float, dtype: DType) -> int:
    with np.errstate(over="ignore"):
        element = np.array(number).astype(dtype.numpy) if dtype.is_float else np.array(number, dtype.numpy)
    return int.from_bytes(element.tobytes(), "little")


class Map(Elementwise):
    """A fused kernel whose values are stored."""

    program: Program

    def lower(self, worker: int, *operands: Region) -> Kernel:
        *inputs, output = operands
        uses, params = _values(self.program, inputs, output.layout.shape, None)
        return Kernel("fused", [*uses, ("output", WRITE, output)], params)

    def rounding(self, output: Spec) -> Rounding:
        return Rounding.BY_DEVICE if programs.is_approximate(self.program) else Rounding.EXACT


class Fold(Primitive):
    """A fused kernel whose values, on each worker by themselves, are reduced or go through a softmax."""

    program: Program
    op: str
    axes: Shape
    unfinished: bool = False
    """Whether the output gets the reduction's totals, a row each, in place of its answers."""
    first: int = 0
    """A kept axis that the output has before the others."""

    def lower(self, worker: int, *operands: Region) -> Kernel:
        *inputs, output = operands
        shape = broadcast_shapes(self.op, [each.layout.shape for each in inputs])
        kept = [axis for axis in range(len(shape)) if axis not in self.axes]
        kept.sort(key=lambda axis: axis != self.first)
        order = (*kept, *self.axes)
        uses, params = _values(self.program, inputs, shape, order)
        params["reduced"] = len(self.axes)
        if self.op == "softmax":
            kind, layout = "softmax", output.layout.permute(order)
        elif self.unfinished:
            kind, layout, params = "reduce", output.layout, params | {"op": self.op, "unfinished": True}
        else:
            answers, wanted = output.layout, tuple(shape[axis] for axis in kept)
            answers = answers if answers.shape == wanted else output.dense(wanted).layout
            kind, layout, params = "reduce", answers, params | {"op": self.op}
        return Kernel(kind, [*uses, ("output", WRITE, output.viewed(layout))], params)


def _values(
    program: Program, inputs: Sequence[Region], shape: Shape, order: Shape | None
) -> tuple[list[Use], dict[str, Any]]:
    """The operands and the params that give a kernel the program's values."""
    uses: list[Use] = []
    params: dict[str, Any] = {"nodes": programs.nodes(program, tuple(each.layout.dtype for each in inputs))}
    counted = programs.position_inputs(program)
    for at, each in enumerate(inputs):
        layout = each.layout.broadcast_to(shape)
        layout = layout if order is None else layout.permute(order)
        if at in counted:
            params.setdefault("positions", []).append(layout)
        else:
            uses.append(("input", READ, each.viewed(layout)))
    return uses, params
