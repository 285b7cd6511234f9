"""cuDNN's OpTensor: `output = op(alpha_1·input_1, alpha_2·input_2) + beta·output`."""

import functools
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from tensorrelay._core.site import here
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE

if TYPE_CHECKING:
    from tensorrelay._core.executor import Executor

Scalar = float | DenseTensor
Checked = tuple[bytes, tuple[DenseTensor, ...], tuple[Any, ...]]
"""A signature, its operands and its scalars."""

_INPUTS = {"add": 2, "mul": 2, "min": 2, "max": 2, "sqrt": 1, "not": 1}
_SCALARS = ("alpha_1", "alpha_2", "beta")
_PLAIN = frozenset((int, float))

_recent: dict[tuple[Any, ...], tuple[bytes, tuple[Any, ...]]] = {}


def check(op: str, input_1: Any, input_2: Any, output: Any, alpha_1: Any, alpha_2: Any, beta: Any) -> Checked:
    """The commonest call, two inputs and Python numbers, costs one look-up after its first time."""
    if not (
        type(input_1) is type(input_2) is type(output) is DenseTensor
        and type(op) is str
        and type(alpha_1) in _PLAIN
        and type(alpha_2) in _PLAIN
        and type(beta) in _PLAIN
        and alpha_1  # As a key, -0.0 would pass for 0.0.
        and alpha_2
    ):
        return _check(op, input_1, input_2, output, (alpha_1, alpha_2, beta))
    first, second, third = input_1._buffer, input_2._buffer, output._buffer
    key = (
        *(op, input_1._layout, input_2._layout, output._layout),
        *(first is second, first is third, second is third, alpha_1, alpha_2, beta),
    )
    known = _recent.get(key)
    if known is None:
        if len(_recent) >= checks.CHECKED:
            _recent.clear()
        known = _recent[key] = _check(op, input_1, input_2, output, (alpha_1, alpha_2, beta))[::2]
    return known[0], (input_1, input_2, output), known[1]


def _check(op: Any, input_1: Any, input_2: Any, output: Any, given: tuple[Any, Any, Any]) -> Checked:
    if not isinstance(op, str) or op not in _INPUTS:
        raise UsageError(f"tensor_op: op must be one of {', '.join(_INPUTS)}, got {op!r:.80}")
    operands = {"input_1": checks.tensor("tensor_op", "input_1", input_1)}
    if _INPUTS[op] == 2:
        operands["input_2"] = checks.tensor("tensor_op", f"input_2 of {op!r}", input_2)
    elif input_2 is not None:
        raise UsageError(f"tensor_op: {op!r} uses input_1 alone. Pass None as input_2")
    operands["output"] = checks.tensor("tensor_op", "output", output)

    scalars = []
    for role, value in zip(_SCALARS, given, strict=True):
        unused = role == "alpha_2" and input_2 is None
        if isinstance(value, DenseTensor) and not unused:
            operands[role] = value
        number = 0 if unused or role in operands else value
        scalars.append(checks.scalar("tensor_op", role, number, output._layout.dtype))
    handles = tuple(operands.values())
    layouts = tuple((role, handle._layout) for role, handle in operands.items())
    reads_output = "beta" in operands or scalars[2] != 0
    return _signature(op, layouts, checks.aliases(handles), reads_output), handles, tuple(scalars)


@functools.lru_cache(checks.CHECKED)
def _signature(
    op: str, layouts: tuple[tuple[str, Layout], ...], aliases: tuple[int, ...], reads: bool
) -> bytes:
    output = dict(layouts)["output"]
    if op == "sqrt" and output.dtype not in FLOATS:
        raise UsageError(f"tensor_op: 'sqrt' needs a float dtype, got {output.dtype}")
    operands = []
    for role, layout in layouts:
        if role == "output":
            operands.append((role, WRITE | READ * reads, layout))
        elif role in _SCALARS:
            if layout.shape:
                raise UsageError(
                    f"tensor_op: {role} must be a number or a 0-d tensor, got shape {layout.shape}"
                )
            if layout.dtype in FLOATS and output.dtype not in FLOATS:
                raise UsageError(
                    f"tensor_op: {role} is {layout.dtype}, but {output.dtype} tensors take whole numbers"
                )
            operands.append((role, READ, layout))
        elif layout.dtype != output.dtype:
            raise UsageError(
                f"tensor_op: {role} is {layout.dtype} and output is {output.dtype}; the dtypes must agree"
            )
        elif not checks.broadcasts(layout.shape, output.shape):
            raise UsageError(
                f"tensor_op: {role} is {layout.shape}, which does not broadcast to output's {output.shape}"
            )
        else:
            operands.append((role, READ, layout.broadcast_to(output.shape)))
    return checks.signature("tensor_op", operands, aliases, op=op)


@dataclass(frozen=True)
class TensorOpArgs:
    """The arguments of `Executor.tensor_op` as a record, checked once when it is made."""

    op: str
    input_1: DenseTensor
    input_2: DenseTensor | None
    output: DenseTensor
    _: KW_ONLY
    alpha_1: Scalar = 1
    alpha_2: Scalar = 1
    beta: Scalar = 0
    _checked: Checked = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        checked = check(
            self.op, self.input_1, self.input_2, self.output, self.alpha_1, self.alpha_2, self.beta
        )
        self.output._buffer.driver.check("tensor_op", self.output.worker, checked[1])
        object.__setattr__(self, "_checked", checked)

    def run(self, ex: "Executor", *, after: Any = ()) -> Token[None]:
        signature, handles, scalars = self._checked
        output = self.output
        return ex._driver.submit(here("tensor_op"), None, signature, handles, (output,), scalars, after)
