"""Plans for `tensor_op`, `copy`, `fill`, fused kernels and users' expressions, on any device.

A back end supplies its dialect and a launcher, and hands these kinds of signature to `prepare`:

    def launcher(program, work):      # once for each plan, with what `Backend.load` gave
        return lambda packed: ...     # for each op, with the kernel's argument struct as bytes

    if signature.kind in elementwise.KINDS:
        return elementwise.prepare(self, signature, render.CUDA, launcher)

`work` is at least 1. On a CPU it is the cost of all elements. On CUDA it counts lines: a thread for each is
best, and any one-dimensional grid is right. A kernel's entry point has the name of its `KernelSource`, and
its only parameter is the struct.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.staging import coincides, with_staging
from tensorrelay_workers.kernels import elementwise as kernel
from tensorrelay_workers.kernels import expression, fused, ir
from tensorrelay_workers.kernels.args import TensorCompilationArg, line_size
from tensorrelay_workers.kernels.elementwise import Dim, Formula, Variant
from tensorrelay_workers.kernels.render import Dialect
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.fused import INPUT, positions
from tensorrelay_workers.protocol.signature import READ, Operand, Signature

Launcher = Callable[[Any, int], Callable[[bytes], object]]

NOTHING = Plan((), lambda programs: lambda blocks, scalars: None, recordable=True)
"""The plan of an op that has no element to write."""

# CUDA unrolls a line, so a costly element gets a short one: it would only be slow to compile.
_COST_OF_A_LINE = 64
_KEPT_FORMULAS = 256


def prepare(backend: Backend, signature: Signature, dialect: Dialect, launcher: Launcher) -> Plan:
    if signature.kind == "fill":
        (dst,) = signature.operands
        signature = signature._replace(operands=(dst._replace(layout=dst.layout.unsigned),))
    formula = _FORMULAS[signature.kind](signature)
    if signature.operands[formula.output - len(formula.positions)].layout.size == 0:
        return NOTHING
    if signature.kind == "copy" and coincides(*signature.operands):
        return NOTHING
    return with_staging(
        backend,
        signature,
        lambda safe: lower(formula, _tensors(safe), dialect, launcher, any_layout=signature.kind == "fused"),
        in_place=("input", "input_1", "input_2"),
    )


def _tensors(signature: Signature) -> Sequence[Operand]:
    """Its operands, with any positions before the last."""
    *others, last = signature.operands
    return [*others, *(Operand("position", 0, -1, each) for each in positions(signature.params)), last]


def _tensor_op(signature: Signature) -> Formula:
    loads = {each.role: ir.Load(at, each.layout.dtype) for at, each in enumerate(signature.operands)}
    op, output = signature.params["op"], loads["output"]
    arithmetic = ir.arithmetic_type(output.dtype)
    carried = "float64" if output.dtype in FLOATS else "int64"

    def factor(name: str, position: int) -> ir.Expr:
        value = loads.get(name) or ir.Scalar(position, carried)
        return ir.cast(ir.cast(value, "bool") if output.dtype == "bool" else value, arithmetic)

    def scaled(scalar: ir.Expr, role: str) -> ir.Expr:
        return ir.apply("mul", scalar, ir.cast(loads[role], arithmetic, quiet=True))

    roles = [role for role in ("input_1", "input_2") if role in loads]
    inputs = [scaled(factor(f"alpha_{at + 1}", at), role) for at, role in enumerate(roles)]
    source = signature.params.get("source")
    value = ir.apply(op, *inputs) if source is None else expression.parse(source).build(inputs, output.dtype)
    if signature.operands[output.position].access & READ:
        beta = factor("beta", 2)
        # Beta may turn out to be 0 only on the device, and 0 times an old NaN is NaN.
        value = ir.select(ir.apply("is_zero", beta), value, ir.apply("add", value, scaled(beta, "output")))
    dtypes = tuple(load.dtype for load in loads.values())
    stored = ir.cast(value, output.dtype, quiet=True)
    return Formula(f"tensor_op_{op}", dtypes, (carried,) * 3, output.position, stored)


def _expression(signature: Signature) -> Formula:
    dtype, output = signature.operands[0].layout.dtype, len(signature.operands) - 1
    carried = "float64" if dtype in FLOATS else "uint64" if dtype == "uint64" else "int64"
    numbers = signature.params["numbers"]
    loads = (ir.Load(at, dtype) for at in itertools.count())
    scalars = (ir.Scalar(at, carried) for at in itertools.count())
    leaves = (next(scalars) if is_number else next(loads) for is_number in numbers)
    arguments = [ir.cast(leaf, ir.arithmetic_type(dtype), quiet=True) for leaf in leaves]
    value = ir.cast(expression.parse(signature.params["source"]).build(arguments, dtype), dtype, quiet=True)
    return Formula("expression", (dtype,) * (output + 1), (carried,) * sum(numbers), output, value)


def _fused(signature: Signature) -> Formula:
    dtypes = tuple(operand.layout.dtype for operand in _tensors(signature))
    return _fused_formula(fused.parse(signature.params["nodes"]), dtypes)


# A loop whose sizes change has a new signature in each iteration, but the same formula and source.
@functools.lru_cache(_KEPT_FORMULAS)
def _fused_formula(nodes: fused.Nodes, dtypes: tuple[str, ...]) -> Formula:
    value, scalars = fused.build(nodes)
    output, inputs = len(dtypes) - 1, sum(node.op == INPUT for node in nodes)
    stored = ir.cast(value, dtypes[-1])
    return Formula("fused", dtypes, scalars, output, stored, ir.cost(value), range(inputs, output))


_fused_source = functools.lru_cache(_KEPT_FORMULAS)(kernel.source)


def _bits(signature: Signature) -> str:
    """Moving elements needs only their size, so dtypes of one size share a kernel."""
    return signature.operands[0].layout.bits.dtype


def _copy(signature: Signature) -> Formula:
    bits = _bits(signature)
    return Formula("copy", (bits, bits), (), 1, ir.Load(0, bits))


def _fill(signature: Signature) -> Formula:
    bits = _bits(signature)
    return Formula("fill", (bits,), ("uint64",), 0, ir.cast(ir.Scalar(0, "uint64"), bits))


_FORMULAS = {
    "tensor_op": _tensor_op,
    "expression": _expression,
    "fused": _fused,
    "copy": _copy,
    "fill": _fill,
}
KINDS = frozenset(_FORMULAS)


def lower(
    formula: Formula,
    operands: Sequence[Operand],
    dialect: Dialect,
    launcher: Launcher,
    *,
    any_layout: bool = False,
) -> Plan:
    """The plan for any formula whose output is not empty and whose inputs coincide with it or lie apart."""
    offsets, dims = _collapse(operands, formula.output)
    sizes = _line_sizes(formula, operands, offsets, dims, dialect)
    output, rank, aligned = operands[formula.output], len(dims), True
    if any_layout:
        line = _fixed_line_size(formula, operands, dialect)
        aligned = sizes[formula.output] >= line > 1
        sizes, rank = [line] * len(operands), len(output.layout.shape)
    same = [at for at, operand in enumerate(operands) if coincides(operand, output)]
    tensors = (
        TensorCompilationArg(size, same[0] if at in same[1:] else None) for at, size in enumerate(sizes)
    )
    variant = Variant(tuple(tensors), kernel.max_rank(rank, dialect), any_layout)

    unit = sizes[formula.output] if dialect.threaded else 1
    work = -(-dims[0][0] // unit) * math.prod(extent for extent, _ in dims[1:])
    geometry = kernel.pack_geometry(offsets, work, dims, aligned, variant, dialect)
    pack = kernel.arguments(formula, geometry).pack

    def bind(programs: Sequence[Any]) -> Launch:
        run = launcher(programs[0], work if dialect.threaded else work * formula.cost)

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            run(pack(*[block.address for block in blocks], *scalars, geometry))

        # Spelling out the commonest case saves a third of a small op's launch.
        def launch_binary(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            x, y, z = blocks
            alpha_1, alpha_2, beta = scalars
            run(pack(x.address, y.address, z.address, alpha_1, alpha_2, beta, geometry))

        is_binary = len(formula.tensors) == len(formula.scalars) == 3 and not formula.positions
        return launch_binary if is_binary else launch

    source = (_fused_source if any_layout else kernel.source)(formula, variant, dialect)
    return Plan((source,), bind, recordable=True)


def _collapse(operands: Sequence[Operand], output: int) -> tuple[list[int], list[Dim]]:
    """Offsets and the fewest dims, innermost first, that walk the output forwards through memory."""
    shape = operands[output].layout.shape
    layouts = [operand.layout.broadcast_to(shape) for operand in operands]
    offsets = [layout.offset for layout in layouts]
    forwards: list[Dim] = []
    for axis, extent in enumerate(shape):
        strides = tuple(layout.strides[axis] for layout in layouts)
        if strides[output] < 0:
            offsets = [offset + (extent - 1) * step for offset, step in zip(offsets, strides, strict=True)]
            strides = tuple(-step for step in strides)
        if extent > 1:
            forwards.append((extent, strides))
    dims: list[Dim] = []
    for extent, strides in sorted(forwards, key=lambda dim: dim[1][output]):
        if dims and strides == tuple(step * dims[-1][0] for step in dims[-1][1]):
            dims[-1] = dims[-1][0] * extent, dims[-1][1]
        else:
            dims.append((extent, strides))
    # An input that runs across the output's rows is read best if its own rows come next.
    for at in range(len(operands)):
        moving = [d for d, (_, strides) in enumerate(dims) if strides[at]]
        if moving and (nearest := min(moving, key=lambda d: abs(dims[d][1][at]))) and moving[0] == 0:
            dims.insert(1, dims.pop(nearest))
    # A single element takes the kernel that a longer vector would.
    return offsets, dims or [(1, tuple(int(operand.layout.shape == shape) for operand in operands))]


def _fixed_line_size(formula: Formula, operands: Sequence[Operand], dialect: Dialect) -> int:
    size = dialect.line_bytes // max(operand.layout.itemsize for operand in operands if operand.access)
    while dialect.threaded and size > 1 and size * formula.cost > _COST_OF_A_LINE:
        size //= 2
    return size


def _line_sizes(
    formula: Formula,
    operands: Sequence[Operand],
    offsets: Sequence[int],
    dims: Sequence[Dim],
    dialect: Dialect,
) -> list[int]:
    steps = [0 if at in formula.positions else step for at, step in enumerate(dims[0][1])]
    if steps[formula.output] != 1 or not set(steps) <= {0, 1}:
        return [1] * len(operands)
    size = min(
        line_size(each.layout.itemsize, offsets[at], [dim[1][at] for dim in dims[::-1]], dialect.line_bytes)
        if dialect.threaded
        else dialect.line_bytes // each.layout.itemsize
        for at, each in enumerate(operands)
        if steps[at]
    )
    return [size if step else 1 for step in steps]
