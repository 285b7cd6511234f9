"""The source of a reduction or a softmax with elementwise ops fused in, and `REDUCTIONS`, the table of them.

reduction.h has the arithmetic, which both dialects share. A back end brings the loops, which may use:

    NAME, TENSORS, OUTPUT   the entry point, the number of tensors, and the position of the last
    OPERANDS                the start of the argument struct: each tensor's first element, the scalars and
                            the divisor. A tensor with no memory has that element's offset
    INPUTS(X)               X(type, position) for each input that the program reads
    OFFSETS(X)              X(position) for each tensor that has no memory, and gives its elements' offsets
    SCALARS(a)              declares the scalars, from the struct at `a`
    ELEMENT(read, offset)   the program's `value`. `read(position)` is an input's element, and
                            `offset(position)` such an offset
    BARE                    whether the values are simply the elements of the one input
    STRUCT_VALUES           is defined if a value is a struct
    LOCATES                 whether `gather` needs the positions of its values
    stored(answer)          the output's element, a `result`
"""

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorrelay_workers.kernels import complexes, fused, ir, render
from tensorrelay_workers.kernels.render import STORAGE, Dialect
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.dtypes import COMPLEXES, DTYPES, FLOATS
from tensorrelay_workers.protocol.fused import INPUT, POSITION, SCALAR, Node

RUN = 8
"""The most values that `gather` takes."""
TOTAL_BYTES = 32
"""No family's total is larger."""


class Formula(NamedTuple):
    """What a kernel computes."""

    nodes: tuple[Node, ...]
    op: str
    """A row of REDUCTIONS."""
    output: str
    unfinished: bool = False
    """Whether it stores its totals, for other workers' to be merged with, rather than their answers."""


class _Total(NamedTuple):
    """A family of reduction.h, with the definitions and functions that it asks for."""

    family: str
    answer: str
    """The dtype that `finish` gives."""
    definitions: str = ""
    functions: tuple[tuple[str, ir.Expr], ...] = ()


class Reduction(NamedTuple):
    total: Callable[[str, str], _Total]
    """Takes the dtypes of the values and of the output."""
    divides: bool = False
    """Whether its last scalar is a divisor."""
    locates: bool = False
    """Whether it needs the positions of its values."""


def _fold(op: str, identity: int | str, lifted: ir.Expr, dtype: str) -> _Total:
    definitions = f"typedef {STORAGE[dtype]} folded;\n#define IDENTITY {identity}\n"
    combined = ir.apply(op, ir.Load(0, dtype), ir.Load(1, dtype))
    return _Total("FOLD", dtype, definitions, (("lift", ir.cast(lifted, dtype)), ("combine", combined)))


def _wrapping(op: str, identity: int, value: str, output: str) -> _Total:
    return _fold(op, identity, ir.Load(0, value), "uint64" if DTYPES[output].itemsize == 8 else "uint32")


def _float_sum(answer: str, value: str, output: str) -> _Total:
    summed = "f32" if value == "float32" and output != "float64" else "f64"
    return _Total("SUM", "float64", f"typedef {summed} summed;\n#define ANSWER {answer}\n")


def _of_complex(family: str, value: str, definitions: str = "", *functions: tuple[str, ir.Expr]) -> _Total:
    lift = "lift", ir.cast(ir.Load(0, value), "complex128")
    return _Total(family, "complex128", definitions, (lift, *functions))


def _complex_fold(op: str, identity: str, value: str) -> _Total:
    combined = complexes.apply(op, ir.Load(0, "complex128"), ir.Load(1, "complex128"))
    return _of_complex("COMPLEX_FOLD", value, f"#define IDENTITY {identity}\n", ("combine", combined))


def _sum(value: str, output: str) -> _Total:
    if output == "bool":
        return _truth("bit_or", 0, value, output)
    if output in COMPLEXES:
        return _of_complex("COMPLEX_SUM", value)
    if value in FLOATS or output in FLOATS:
        return _float_sum("sum", value, output)
    return _wrapping("add", 0, value, output)


def _prod(value: str, output: str) -> _Total:
    if output == "bool":
        return _truth("bit_and", 1, value, output)
    if output in COMPLEXES:
        return _complex_fold("multiply", "1, 0", value)
    if value in FLOATS or output in FLOATS:
        return _Total("PRODUCT", "float64")
    return _wrapping("mul", 1, value, output)


def _truth(op: str, identity: int, value: str, output: str) -> _Total:
    return _fold(op, identity, ir.cast(ir.Load(0, value), "bool"), "uint8")


def _spread(answer: str, value: str, output: str) -> _Total:
    return _Total(
        "SPREAD", "float64", f"#define ANSWER {answer}\n", (_unary("square_root", "sqrt", "float64"),)
    )


def _worst(op: str, dtype: str) -> str:
    if dtype in FLOATS:
        return f"f32_from_bits({0x7F80_0000 if op == 'min' else 0xFF80_0000:#x}u)"
    limits = np.iinfo(dtype)
    return f"{(limits.max if op == 'min' else limits.min) % (1 << 64):#x}ull"


def _extreme(op: str, value: str, output: str) -> _Total:
    if value in COMPLEXES:
        return _complex_fold(f"{op}imum", ", ".join([_worst(op, "float64")] * 2), value)
    return _fold(op, _worst(op, value), ir.Load(0, value), value)


def _position(op: str, order: str, value: str, output: str) -> _Total:
    definitions = f"#define IDENTITY {_worst(op, value)}\n#define AT_LEAST_AS_GOOD {order}\n"
    return _Total("POSITION", "int64", definitions)


def _softmax(value: str, output: str) -> _Total:
    return _Total("SOFTMAX", value, functions=(_unary("exponential", "exp", value),))


def _unary(name: str, op: str, dtype: str) -> tuple[str, ir.Expr]:
    return name, ir.apply(op, ir.Load(0, dtype))


REDUCTIONS = {
    "sum": Reduction(_sum),
    "prod": Reduction(_prod),
    "mean": Reduction(functools.partial(_float_sum, "sum / count")),
    "var": Reduction(functools.partial(_spread, "variance"), divides=True),
    "std": Reduction(functools.partial(_spread, "square_root(variance)"), divides=True),
    "min": Reduction(functools.partial(_extreme, "min")),
    "max": Reduction(functools.partial(_extreme, "max")),
    "argmin": Reduction(functools.partial(_position, "min", "<="), locates=True),
    "argmax": Reduction(functools.partial(_position, "max", ">="), locates=True),
    "any": Reduction(functools.partial(_truth, "bit_or", 0)),
    "all": Reduction(functools.partial(_truth, "bit_and", 1)),
    "softmax": Reduction(_softmax),
    "checksum": Reduction(lambda value, output: _Total("CHECKSUM", "uint64"), locates=True),
}


def operands(formula: Formula) -> struct.Struct:
    """Packs OPERANDS from the addresses and the op's scalars."""
    tensors = 1 + sum(node.op in (INPUT, POSITION) for node in formula.nodes)
    scalars = "".join(ir.SCALAR_CODES[node.dtype] for node in formula.nodes if node.op == SCALAR)
    return struct.Struct(f"<{tensors}Q{scalars}{'d' if REDUCTIONS[formula.op].divides else '8x'}")


@functools.lru_cache(maxsize=1024)
def cost(formula: Formula) -> int:
    """As `ir.cost`, for one value."""
    return ir.cost(fused.build(formula.nodes)[0]) + (formula.op == "softmax")


@functools.lru_cache(maxsize=1024)
def totals_source(op: str, output: str, dialect: Dialect) -> KernelSource:
    """The kernel that merges and finishes the totals of an unfinished reduction."""
    loops = render.packaged_text(__package__, "totals.h")
    return source(Formula((Node(INPUT, "float64"),), op, output), dialect, loops, f"totals_{op}")


@functools.lru_cache(maxsize=1024)
def source(formula: Formula, dialect: Dialect, loops: str, of_totals: str = "") -> KernelSource:
    """`of_totals` is the kernel's name if its inputs are totals rather than values."""
    last, scalars = fused.build(formula.nodes)
    value = ir.cast(last, ir.arithmetic_type(last.dtype), quiet=True)
    total = REDUCTIONS[formula.op].total(value.dtype, formula.output)
    stored = ir.cast(ir.Load(0, total.answer), formula.output, quiet=True)
    functions = {"element": value, "stored": stored, **dict(total.functions)}
    name = of_totals or ("softmax" if formula.op == "softmax" else f"reduce_{formula.op}")
    inputs = sum(node.op in (INPUT, POSITION) for node in formula.nodes)
    leaves = render.leaves(value)
    loads = [leaf for leaf in leaves if isinstance(leaf, ir.Load)]
    offsets = [leaf for leaf in leaves if isinstance(leaf, ir.Offset)]
    calls: dict[ir.Leaf, str] = {leaf: f"read({leaf.position})" for leaf in loads}
    calls |= {leaf: f"offset({leaf.position})" for leaf in offsets}
    arguments = (calls.get(leaf) or render.leaf_name(leaf) for leaf in leaves)
    numbers = [(STORAGE[dtype], f"s{at}") for at, dtype in enumerate(scalars)]
    members = "".join(f"{kind} {each}; " for kind, each in numbers)
    macros = {
        total.family: "",
        **({"UNFINISHED": ""} if formula.unfinished else {}),
        **({"TRAVELS": ""} if formula.unfinished or of_totals else {}),
        **({"STRUCT_VALUES": ""} if value.dtype == "complex128" else {}),
        "ANSWER_STORAGE": STORAGE[formula.output],
        "LOCATES": int(REDUCTIONS[formula.op].locates),
        "NAME": name,
        "RUN": RUN,
        "UNROLLED": '_Pragma("unroll")' if dialect.threaded else f'_Pragma("GCC unroll {RUN}")',
        "TENSORS": inputs + 1,
        "OUTPUT": inputs,
        "BARE": int(isinstance(value, ir.Load) and inputs == 1),
        "OPERANDS": f"void *first[TENSORS]; {members}f64 divisor;",
        "INPUTS(X)": " ".join(f"X({STORAGE[leaf.dtype]}, {leaf.position})" for leaf in loads),
        "OFFSETS(X)": " ".join(f"X({leaf.position})" for leaf in offsets),
        "SCALARS(a)": " ".join(f"const {kind} {each} = (a)->{each};" for kind, each in numbers),
        "ELEMENT(read, offset)": f"element({', '.join(arguments)})",
    }
    parts = (
        render.prelude(dialect, *functions.values()),
        *(render.function(each, root, dialect) for each, root in functions.items()),
        *(f"#define {macro} {text}\n" for macro, text in macros.items()),
        f"typedef {STORAGE[value.dtype]} value;\n",
        total.definitions,
        render.packaged_text(__package__, "reduction.h"),
        loops,
    )
    args = canonical.pack({"value": last.dtype, "output": formula.output, "nodes": len(formula.nodes)})
    return KernelSource(name, args, "".join(parts), dialect.exact_options)
