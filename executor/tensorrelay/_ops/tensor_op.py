"""cuDNN's OpTensor: `output = op(alpha_1·input_1, alpha_2·input_2) + beta·output`."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ir import layouts, strategy
from tensorrelay._ir.basics import Elementwise
from tensorrelay._ir.primitive import Kernel, Rounding, Use
from tensorrelay._ir.site import here
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.strategy import Apart, Rule
from tensorrelay._ops import checks, promotion
from tensorrelay._ops.bind import issue
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.dtypes import FLOATS, DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

Scalar = float | Tensor
_ZERO, _ONE = 0, 1

_INPUTS: dict[str, tuple[str, ...]] = dict.fromkeys(("add", "mul", "min", "max"), ("input_1", "input_2"))
_INPUTS |= dict.fromkeys(("sqrt", "not"), ("input_1",))
_SCALARS = ("alpha_1", "alpha_2", "beta")


class TensorOp(Elementwise):
    op: str
    roles: tuple[str, ...]
    """Of its inputs: the op's own, then the scalars that are tensors."""
    dtype: str
    reads_output: bool

    def lower(self, worker: int, *operands: Region) -> Kernel:
        *inputs, output = operands
        shape, count = output.layout.shape, len(_INPUTS[self.op])
        self.check([each.layout for each in inputs], shape)
        uses: list[Use] = [
            (role, READ, each if role in _SCALARS else each.viewed(each.layout.broadcast_to(shape)))
            for role, each in zip(self.roles, inputs, strict=True)
        ]
        uses.insert(count, ("output", WRITE | READ * self.reads_output, output))
        return Kernel("tensor_op", uses, {"op": self.op}, ("tensor_op", self.op, self.dtype))

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        self.check([spec.view for spec in inputs], shape)
        return super().rule(inputs, shape)

    def rounding(self, output: Spec) -> Rounding:
        return Rounding.BY_DEVICE if output.dtype.is_float else Rounding.EXACT

    def check(self, inputs: Sequence[Layout], shape: Shape) -> None:
        dtype = self.dtype
        if self.op == "sqrt" and dtype not in FLOATS:
            raise UsageError(f"tensor_op: 'sqrt' needs a float dtype, got {dtype}")
        for role, layout in zip(self.roles, inputs, strict=True):
            if role in _SCALARS:
                if layout.shape:
                    raise UsageError(
                        f"tensor_op: {role} must be a number or a 0-d tensor, got shape {layout.shape}"
                    )
                if layout.dtype in FLOATS and dtype not in FLOATS:
                    raise UsageError(
                        f"tensor_op: {role} is {layout.dtype}, but {dtype} tensors take whole numbers"
                    )
            elif layout.dtype != dtype:
                raise UsageError(
                    f"tensor_op: {role} is {layout.dtype} and output is {dtype}; the dtypes must agree"
                )
            elif not layouts.broadcasts(layout.shape, shape):
                raise UsageError(
                    f"tensor_op: {role} is {layout.shape}, which does not broadcast to output's {shape}"
                )


Checked = tuple[TensorOp, tuple[Tensor, ...], tuple[Any, ...]]
"""A primitive, its inputs and its scalars."""


def tensor_op(
    stream: Stream,
    site: str,
    op: str,
    input_1: Any,
    input_2: Any,
    output: Any,
    alpha_1: Any,
    alpha_2: Any,
    beta: Any,
    after: Any,
) -> Token[None]:
    # The commonest case is spelt out.
    if (
        type(op) is str
        and isinstance(input_1, Tensor)
        and isinstance(input_2, Tensor)
        and isinstance(output, Tensor)
        and (type(alpha_1) is float or alpha_1 is _ONE)
        and (type(alpha_2) is float or alpha_2 is _ONE)
        and (type(beta) is float or beta is _ZERO or beta is _ONE)
        and (primitive := _of_two_floats(op, output._spec.dtype, beta != 0))
    ):
        scalars = alpha_1 * 1.0, alpha_2 * 1.0, beta * 1.0
        return issue(stream, site, primitive, (input_1, input_2, output), 1, scalars, after)
    return _submit(
        stream, site, output, _check(op, input_1, input_2, output, (alpha_1, alpha_2, beta)), after
    )


@functools.lru_cache(CACHED)
def _of_two_floats(op: str, dtype: DType, reads_output: bool) -> TensorOp | None:
    roles = _INPUTS.get(op, ())
    return TensorOp(op, roles, dtype, reads_output) if dtype.is_float and len(roles) == 2 else None


def _submit(stream: Stream, site: str, output: Tensor, checked: Checked, after: Any) -> Token[None]:
    primitive, inputs, scalars = checked
    return issue(stream, site, primitive, (*inputs, output), 1, scalars, after)


def _check(op: Any, input_1: Any, input_2: Any, output: Any, given: tuple[Any, Any, Any]) -> Checked:
    if type(op) is not str or op not in _INPUTS:
        raise UsageError(f"tensor_op: op must be one of {', '.join(_INPUTS)}, got {op!r:.80}")
    roles = _INPUTS[op]
    inputs: tuple[Tensor, ...] = (input_1, input_2)
    if len(roles) == 1:
        if input_2 is not None:
            raise UsageError(f"tensor_op: {op!r} uses input_1 alone. Pass None as input_2")
        inputs, given = (input_1,), (given[0], 0, given[2])
    if not (isinstance(input_1, Tensor) and isinstance(inputs[-1], Tensor) and isinstance(output, Tensor)):
        for role, handle in zip((*roles, "output"), (*inputs, output), strict=True):
            checks.tensor("tensor_op", role, handle)
    dtype, scalars = output._spec.dtype, list[Any]()
    promotion.require_real("tensor_op", dtype)
    for value in given:
        role = _SCALARS[len(scalars)]
        if isinstance(value, Tensor):
            promotion.require_real("tensor_op", value._spec.dtype)
            roles, inputs, value = (*roles, role), (*inputs, value), 0
        scalars.append(checks.scalar("tensor_op", role, value, dtype))
    return TensorOp(op, roles, dtype, scalars[2] != 0 or "beta" in roles), inputs, tuple(scalars)


@dataclass(frozen=True, eq=False)
class TensorOpArgs:
    """The arguments of `Executor.tensor_op` as a record, checked once when it is made."""

    op: str
    input_1: Tensor
    input_2: Tensor | None
    output: Tensor
    _: KW_ONLY
    alpha_1: Scalar = 1
    alpha_2: Scalar = 1
    beta: Scalar = 0
    _checked: Checked = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        given = (self.alpha_1, self.alpha_2, self.beta)
        checked = _check(self.op, self.input_1, self.input_2, self.output, given)
        primitive, inputs, _ = checked
        tensors = (self.output, *inputs)
        primitive.check([each._spec.view for each in inputs], self.output.shape)
        layouts.require_writable("tensor_op", "output", self.output._spec.view)
        checks.require_usable(self.output._stream, "tensor_op", tensors)
        try:
            strategy.require_together([each._spec for each in tensors])
        except Apart as apart:
            raise checks.misplaced("tensor_op", apart.worker, tensors[apart.position]) from None
        object.__setattr__(self, "_checked", checked)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if type(other) is TensorOpArgs else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        """Tensors count by identity here: their own `==` compares elements."""
        given = (self.op, self.input_1, self.input_2, self.output, self.alpha_1, self.alpha_2, self.beta)
        return tuple((id(each),) if isinstance(each, Tensor) else each for each in given)

    def run(self, ex: Any, *, after: Any = ()) -> Token[None]:
        return _submit(ex._stream, here("tensor_op"), self.output, self._checked, after)
