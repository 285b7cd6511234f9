"""The nodes of a fused kernel as one expression. An op's row is in `ir.OPS`, under its array API name."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorrelay_workers.kernels import complexes, ir, neighbours, sequences
from tensorrelay_workers.protocol.dtypes import COMPLEXES, INTEGERS
from tensorrelay_workers.protocol.fused import INPUT, POSITION, SCALAR, SEQUENCES, Node

Nodes = tuple[Node, ...]

# The rows that `tensor_op` and users' expressions know by shorter names.
_ROWS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "minimum": "min",
    "maximum": "max",
    "bitwise_invert": "invert",
    "real": "positive",
    "conj": "positive",
    "logical_not": "is_zero",
    **{f"{kind}_{op}": f"bit_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor")},
}
# The sign of a NaN matters to these, and a quiet cast may lose it.
_OF_SIGNS = ("signbit", "copysign", "negative", "positive", "abs", "real", "conj")
_EXPONENT_LIMIT = 1 << 16
"""Any float overflows or underflows by this power of two, which a float32 and an int32 both hold."""


def parse(nodes: Iterable[Sequence[Any]]) -> Nodes:
    """Nodes as they arrive in a signature, made hashable."""
    return tuple(Node(op, dtype, tuple(operands), tuple(takes)) for op, dtype, operands, takes in nodes)


def build(nodes: Iterable[Sequence[Any]]) -> tuple[ir.Expr, tuple[str, ...]]:
    """The last node's value, and the dtype of each scalar."""
    values: list[ir.Expr] = []
    scalars: list[str] = []
    inputs = 0
    for node in parse(nodes):
        if node.op in (INPUT, POSITION):
            values.append((ir.Load if node.op == INPUT else ir.Offset)(inputs, node.dtype))
            inputs += 1
        elif node.op == SCALAR:
            values.append(ir.Scalar(len(scalars), node.dtype))
            scalars.append(node.dtype)
        else:
            values.append(_value(node, [values[at] for at in node.operands]))
    return values[-1], tuple(scalars)


def _value(node: Node, given: Sequence[ir.Expr]) -> ir.Expr:
    op, quiet = node.op, node.op not in _OF_SIGNS
    operands = [ir.cast(value, dtype) for value, dtype in zip(given, node.takes, strict=True)]
    if op == "astype":
        return ir.cast(operands[0], node.dtype)
    if op in SEQUENCES:
        return ir.cast(sequences.VALUES[op](node.dtype, *operands), node.dtype)
    if op == "where":
        return ir.cast(ir.select(*operands), node.dtype)
    if op == "complex":
        return ir.from_parts(*operands)
    if op == "imag":
        return ir.parts(operands[0])[1]
    if op in ("nextafter", "spacing"):
        return neighbours.value(op, *operands)
    if op == "bitwise_invert" and node.dtype == "bool":
        op = "logical_not"
    elif op == "pow" and isinstance(given[1], ir.Scalar):
        op = "scalar_pow"
    if op.startswith("logical_"):
        operands = [ir.cast(value, "bool") for value in operands]
    if operands[0].dtype in COMPLEXES:
        return complexes.apply(op, *operands)
    numbers = [ir.cast(value, ir.arithmetic_type(value.dtype), quiet=quiet) for value in operands]
    return ir.cast(_apply(_ROWS.get(op, op), numbers), node.dtype, quiet=quiet)


def _apply(op: str, operands: Sequence[ir.Expr]) -> ir.Expr:
    if op == "reciprocal" and operands[0].dtype in INTEGERS:
        return ir.apply(op, ir.cast(operands[0], "float64"))
    if op == "ldexp":
        x, power = operands[0], ir.cast(operands[1], operands[0].dtype)
        for bound, limit in ("min", _EXPONENT_LIMIT), ("max", -_EXPONENT_LIMIT):
            power = ir.apply(bound, power, ir.Constant(float(limit), x.dtype))
        return ir.apply(op, x, power)
    if {value.dtype for value in operands} == {"int64", "uint64"}:
        # A negative number compares with any unsigned one as it does with 0.
        zero = ir.Constant(0, "int64")
        signed = next(value for value in operands if value.dtype == "int64")
        return ir.select(
            ir.apply("less", signed, zero),
            ir.apply(op, *(value if value is signed else zero for value in operands)),
            ir.apply(op, *(ir.cast(value, "uint64") for value in operands)),
        )
    return ir.apply(op, *operands)
