"""Expressions as C and as CUDA C. The two differ only by the data in a `Dialect`."""

import functools
import math
from importlib import resources
from typing import NamedTuple

from tensorrelay_workers.kernels import helpers, ir
from tensorrelay_workers.protocol.dtypes import DTYPES, INTEGERS


class Dialect(NamedTuple):
    inline: str
    restrict: str
    math_prefix: str
    vector_prefix: str
    """That of the math functions that a loop can call at full speed."""
    line_bytes: int
    """The width of a vector load."""
    threaded: bool
    """Whether each line has a thread of its own and must be aligned, as on a GPU."""
    exact_options: tuple[str, ...]
    """The options that forbid fusing a multiply and an add."""


C = Dialect(
    inline="static inline __attribute__((always_inline, unused))",
    restrict="restrict",
    math_prefix="__builtin_",
    vector_prefix="vector_",
    line_bytes=32,
    threaded=False,
    exact_options=("-ffp-contract=off",),
)
CUDA = Dialect(
    inline="__device__ __forceinline__",
    restrict="__restrict__",
    math_prefix="",
    vector_prefix="",
    line_bytes=16,
    threaded=True,
    exact_options=("--fmad=false",),
)

STORAGE = {
    "bool": "u8",
    **{name: name[0] + str(8 * DTYPES[name].itemsize) for name in (*INTEGERS, "float32", "float64")},
    **{name: f"u{8 * DTYPES[name].itemsize}" for name in ir.SMALL_FLOATS},
    "complex64": "u64",
    "complex128": "c128",
}
"""The prelude's type that holds an element of each dtype."""


@functools.cache
def packaged_text(package: str, name: str) -> str:
    """A source file that ships beside a package's modules."""
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")


def prelude(dialect: Dialect, *roots: ir.Expr) -> str:
    """The types `i8` to `f64`, INLINE, RESTRICT, the conversions, and the helpers that `roots` call.

    It includes no header.
    """
    macros = f"#define INLINE {dialect.inline}\n#define RESTRICT {dialect.restrict}\n"
    code = "".join(function("root", root, dialect) for root in roots)
    return macros + packaged_text(__package__, "prelude.h") + helpers.needed_by(code, dialect.math_prefix)


def convert(value: str, source: str, target: str, *, quiet: bool = False) -> str:
    """The text that turns `value`, held in the storage type of `source`, into that of `target`."""
    if source == target:
        return value
    if source in ir.SMALL_FLOATS:
        prefix = "quiet_" if quiet and source == "float16" else ""
        return convert(f"{prefix}from_{source}({value})", "float32", target, quiet=quiet)
    if target in ir.SMALL_FLOATS:
        prefix = "quiet_" if quiet and target == "float16" else ""
        if source != "float32" and DTYPES[source].itemsize > 2:
            value = f"narrow_to_odd((f64)({value}))"
        return f"{prefix}to_{target}({value})"
    if "bool" in (source, target):
        return f"({STORAGE[target]})(({value}) != 0)"
    if source not in INTEGERS and target in INTEGERS:
        through = {"uint64": "u64", "int64": "i64", "uint32": "i64"}.get(target, "i32")
        value = f"{STORAGE[source]}_to_{through}({value})"
    return f"({STORAGE[target]})({value})"


def leaf_name(leaf: ir.Leaf) -> str:
    return f"{'s' if isinstance(leaf, ir.Scalar) else 'x'}{leaf.position}"


def leaves(root: ir.Expr) -> list[ir.Leaf]:
    """What an expression reads, in the order of its function's parameters."""
    return [node for node in ir.in_order(root) if isinstance(node, ir.Leaf)]


def function(name: str, root: ir.Expr, dialect: Dialect) -> str:
    """An inline function from the expression's leaves to its value, one statement a node."""
    names: dict[ir.Expr, str] = {}
    lines: list[str] = []
    for node in ir.in_order(root):
        if isinstance(node, ir.Leaf):
            names[node] = leaf_name(node)
            continue
        names[node] = f"v{len(lines)}"
        text = _value(node, [names[child] for child in ir.children(node)], dialect)
        lines.append(f"    const {STORAGE[node.dtype]} {names[node]} = {text};\n")
    parameters = ", ".join(f"{STORAGE[leaf.dtype]} {leaf_name(leaf)}" for leaf in leaves(root))
    return (
        f"INLINE {STORAGE[root.dtype]} {name}({parameters}) {{\n"
        f"{''.join(lines)}    return {names[root]};\n}}\n"
    )


def _literal(value: int | float) -> str:
    if isinstance(value, int):
        return f"{value % (1 << 64):#x}ull"
    if math.isfinite(value):
        return value.hex()
    bits = 0x7FC0_0000 if math.isnan(value) else 0x7F80_0000 if value > 0 else 0xFF80_0000
    return f"f32_from_bits({bits:#x}u)"


def _value(
    node: ir.Constant | ir.Cast | ir.Apply | ir.Repack | ir.Select, operands: list[str], dialect: Dialect
) -> str:
    if isinstance(node, ir.Constant):
        return f"({STORAGE[node.dtype]}){_literal(node.value)}"
    if isinstance(node, ir.Cast):
        return convert(operands[0], node.value.dtype, node.dtype, quiet=node.quiet)
    if isinstance(node, ir.Select):
        return "{} ? {} : {}".format(*operands)
    if isinstance(node, ir.Repack):
        return f"{node.function}({', '.join(operands)})"
    dtype = node.operands[0].dtype
    text = ir.template(node.op, dtype).format(
        *operands,
        u="(u64)" if DTYPES[dtype].itemsize == 8 else "(u32)",
        m=dialect.math_prefix,
        v=dialect.vector_prefix,
        f="f" if dtype == "float32" else "",
    )
    return f"({STORAGE[node.dtype]})({text})"
