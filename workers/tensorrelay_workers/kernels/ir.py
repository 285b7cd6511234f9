"""Typed expressions over one element of each tensor.

Nothing converts implicitly. The 8- and 16-bit floats are storage types: an expression casts them to
float32 to compute, so every rounding is a visible `Cast`. So are the complex ones: an expression computes
with their `parts`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tensorrelay_workers.protocol.dtypes import COMPLEXES, INTEGERS, DType

SMALL_FLOATS = ("float8_e4m3fn", "bfloat16", "float16")
SCALAR_CODES = {"float64": "d", "int64": "q", "uint64": "Q"}
"""For `struct`, of the dtypes that a `Scalar` may have."""


class Op(NamedTuple):
    """An op as C, for floats and for integers; None where it has no meaning.

    In the templates `{0}`, `{1}` and `{2}` name the operands, `{u}` casts to an unsigned type that does
    not promote to int (so that overflow wraps), and `{m}name{f}` is the C library's function `name`.
    `{v}name{f}` is the same function in a form that vectorises: on a CPU, that of the math headers.
    """

    arity: int
    floats: str | None
    integers: str | None
    result: str | None = None
    """The result's dtype, if it is not that of the operands."""
    cost: int = 1
    """Roughly how many additions it is worth."""


MATH = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tan", "tanh", "erf"), 1),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), 1),
    **dict.fromkeys(("pow", "atan2"), 2),
}
"""The C library's functions that a user's expression calls, as the ops `libm_<name>`, with their arity."""

_TRANSCENDENTAL = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "log2", "log10", "erf"), 1),
    **dict.fromkeys(("exp2", "cbrt", "erfc"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1),
    "atan2": 2,
}
# CUDA's hypot rounds up to infinity at the largest float, even where the other side is too short to count.
_LONGER = "{m}fabs{f}(%s) >= 0x1p30{f} * {m}fabs{f}(%s) ? {m}fabs{f}(%s) : "
_HYPOT = _LONGER % ("{0}", "{1}", "{0}") + _LONGER % ("{1}", "{0}", "{1}") + "{v}hypot{f}({0}, {1})"
_ARGUMENTS = {1: "{f}({0})", 2: "{f}({0}, {1})"}

_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
# C traps on a divisor of 0, and on the lowest integer over -1. It rounds towards zero, and NumPy down.
_BY_MINUS_ONE = "({1} < 0 && {1} + 1 == 0)"
_ROUNDED_UP = "({0} % {1} != 0 && ({0} < 0) != ({1} < 0))"
_FLOOR_DIVIDE = "{1} == 0 ? 0 : " + _BY_MINUS_ONE + " ? 0 - {u}{0} : {u}({0} / {1}) - " + _ROUNDED_UP
_REMAINDER = "{1} == 0 || " + _BY_MINUS_ONE + " ? 0 : {0} % {1} + (" + _ROUNDED_UP + " ? {1} : 0)"
# C leaves other counts undefined.
_SHIFTS = "{u}{1} < 8 * sizeof({0})"
_POWER = "integer_power({0}, {1})"
_LOGADDEXP = (
    "({0} > {1} ? {0} : {1})"
    " + ({0} == {1} ? 0.6931471805599453{f} : {v}log1p{f}({v}exp{f}(-{m}fabs{f}({0} - {1}))))"
)
_LOGADDEXP2 = (
    "({0} > {1} ? {0} : {1})"
    " + ({0} == {1} ? 1 : 1.4426950408889634{f} * {v}log1p{f}({v}exp2{f}(-{m}fabs{f}({0} - {1}))))"
)
_SIZES = "({0} < 0 ? 0 - (u64){0} : (u64){0}, {1} < 0 ? 0 - (u64){1} : (u64){1})"
_BITS_SET = "sizeof({0}) == 8 ? count_bits(%s) : count_bitsf(%s)" % (("{0} < 0 ? 0 - {u}{0} : {u}{0}",) * 2)

OPS = {
    "add": Op(2, "{0} + {1}", "{u}{0} + {u}{1}"),
    "sub": Op(2, "{0} - {1}", "{u}{0} - {u}{1}"),
    "mul": Op(2, "{0} * {1}", "{u}{0} * {u}{1}"),
    "min": Op(2, "({0} < {1}) | ({0} != {0}) ? {0} : {1}", "{0} < {1} ? {0} : {1}"),
    "max": Op(2, "({0} > {1}) | ({0} != {0}) ? {0} : {1}", "{0} > {1} ? {0} : {1}"),
    "sqrt": Op(1, "{m}sqrt{f}({0})", None, cost=4),
    "not": Op(1, "1 - {0}", "1 - {u}{0}"),
    "is_zero": Op(1, "{0} == 0", "{0} == 0", result="bool"),
    "neg": Op(1, "-{0}", "0 - {u}{0}"),
    "abs": Op(1, "{m}fabs{f}({0})", "{0} < 0 ? 0 - {u}{0} : {u}{0}"),
    "div": Op(2, "{0} / {1}", None, cost=4),
    "floor_div": Op(2, None, _FLOOR_DIVIDE, cost=60),
    "mod": Op(2, None, _REMAINDER, cost=60),
    "bit_and": Op(2, None, "{0} & {1}"),
    "bit_or": Op(2, None, "{0} | {1}"),
    "bit_xor": Op(2, None, "{0} ^ {1}"),
    "invert": Op(1, None, "~{0}"),
    **{name: Op(2, f"{{0}} {c} {{1}}", f"{{0}} {c} {{1}}", "bool") for name, c in _COMPARISONS.items()},
    "floor_divide": Op(2, "floor_divide{f}({0}, {1})", _FLOOR_DIVIDE, cost=100),
    "remainder": Op(2, "floor_remainder{f}({0}, {1})", _REMAINDER, cost=100),
    "positive": Op(1, "{0}", "{0}"),
    "square": Op(1, "{0} * {0}", "{u}{0} * {u}{0}"),
    "reciprocal": Op(1, "1 / {0}", None, cost=4),
    "sign": Op(1, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", "({0} > 0) - ({0} < 0)"),
    "pow": Op(2, "{v}pow{f}({0}, {1})", _POWER, cost=100),
    "scalar_pow": Op(
        2,
        "{v}scalar_pow{f}({0}, {1})",
        "{1} == 2 ? {u}{0} * {u}{0} : " + _POWER,
        cost=100,
    ),
    "shortcut_pow": Op(2, "cheap_pow{f}({0}, {1}, {0})", "{1} == 2 ? {u}{0} * {u}{0} : {u}{0}", cost=12),
    "logaddexp": Op(2, _LOGADDEXP, None, cost=60),
    "logaddexp2": Op(2, _LOGADDEXP2, None, cost=60),
    "expit": Op(1, "1 / (1 + {v}exp{f}(-{0}))", None, cost=30),
    "fmod": Op(2, "{m}fmod{f}({0}, {1})", "{1} == 0 || " + _BY_MINUS_ONE + " ? 0 : {0} % {1}", cost=100),
    "fmin": Op(2, "({0} <= {1}) | ({1} != {1}) ? {0} : {1}", "{0} < {1} ? {0} : {1}"),
    "fmax": Op(2, "({0} >= {1}) | ({1} != {1}) ? {0} : {1}", "{0} > {1} ? {0} : {1}"),
    "gcd": Op(2, None, "common_divisor" + _SIZES, cost=300),
    "lcm": Op(2, None, "common_multiple" + _SIZES, cost=300),
    "bitwise_count": Op(1, None, _BITS_SET, "uint8", cost=10),
    "ldexp": Op(2, "{m}ldexp{f}({0}, (i32){1})", None, cost=60),
    "mantissa": Op(1, "mantissa{f}({0})", None, cost=6),
    "exponent": Op(1, "binary_exponent{f}({0})", None, "int32", cost=6),
    "copysign": Op(2, "{m}copysign{f}({0}, {1})", None),
    "signbit": Op(1, "{m}copysign{f}(1.0{f}, {0}) < 0", "{0} < 0", "bool"),
    "floor": Op(1, "{m}floor{f}({0})", "{0}"),
    "ceil": Op(1, "{m}ceil{f}({0})", "{0}"),
    "trunc": Op(1, "{m}trunc{f}({0})", "{0}"),
    "round": Op(1, "{m}rint{f}({0})", "{0}"),
    "isnan": Op(1, "{0} != {0}", "0", "bool"),
    "isinf": Op(1, "{m}fabs{f}({0}) == f32_from_bits(0x7f800000)", "0", "bool"),
    "isfinite": Op(1, "{m}fabs{f}({0}) < f32_from_bits(0x7f800000)", "1", "bool"),
    "bitwise_left_shift": Op(2, None, _SHIFTS + " ? {u}{0} << {1} : 0"),
    "bitwise_right_shift": Op(2, None, _SHIFTS + " ? {0} >> {1} : {0} < 0 ? -1 : 0"),
    **{name: Op(n, "{v}" + name + _ARGUMENTS[n], None, cost=30) for name, n in _TRANSCENDENTAL.items()},
    "hypot": Op(2, _HYPOT, None, cost=30),
    "random_bits": Op(3, None, "random_bits({0}, {1}, {2})", cost=80),
    "random_uniform": Op(3, None, "random_uniform({0}, {1}, {2})", "float64", cost=90),
    "random_normal": Op(3, None, "random_normal({0}, {1}, {2})", "float64", cost=180),
    **{f"libm_{name}": Op(n, "{m}" + name + _ARGUMENTS[n], None, cost=100) for name, n in MATH.items()},
}


@dataclass(frozen=True, slots=True)
class Load:
    """The current element of the kernel's tensor at `position`."""

    position: int
    dtype: str


@dataclass(frozen=True, slots=True)
class Offset:
    """Where the current element of the tensor at `position` would lie. That tensor has no memory."""

    position: int
    dtype: str = "int64"


@dataclass(frozen=True, slots=True)
class Scalar:
    """A launch argument: float64, int64 or uint64."""

    position: int
    dtype: str


# The inner nodes compare by identity: a graph that reuses its values would take exponential time to hash.
@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    """Part of the source: an integer that fits its dtype, or a float64."""

    value: int | float
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Cast:
    value: "Expr"
    dtype: str
    quiet: bool


@dataclass(frozen=True, slots=True, eq=False)
class Apply:
    op: str
    operands: tuple["Expr", ...]
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Repack:
    """The same bits as another dtype: a float's or an integer's, or those of a complex number's parts."""

    function: str
    """Of C. It is empty where both dtypes are stored alike."""
    operands: tuple["Expr", ...]
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Select:
    condition: "Expr"
    if_true: "Expr"
    if_false: "Expr"
    dtype: str


Leaf = Load | Offset | Scalar
Expr = Leaf | Constant | Cast | Apply | Repack | Select


def cast(value: Expr, dtype: str, *, quiet: bool = False) -> Expr:
    """As NumPy's `astype`: one rounding to nearest even, integers wrap, and bool is `!= 0`.

    A `quiet` cast may change a NaN's payload as arithmetic would. Next to arithmetic that cannot be seen,
    and it makes a float16 conversion one instruction.
    """
    if value.dtype == dtype:
        return value
    if dtype in COMPLEXES:
        return from_parts(*(cast(part, DType.named(dtype).real, quiet=quiet) for part in parts(value)))
    if value.dtype not in COMPLEXES:
        return Cast(value, dtype, quiet)
    re, im = parts(value)
    return cast(
        apply("add", apply("abs", re), apply("abs", im)) if dtype == "bool" else re, dtype, quiet=quiet
    )


def parts(value: Expr) -> tuple[Expr, ...]:
    """The real and the imaginary one, of a value of any dtype."""
    if value.dtype not in COMPLEXES:
        return value, Constant(0, value.dtype)
    if isinstance(value, Repack):
        return value.operands
    real = DType.named(value.dtype).real
    return tuple(
        Repack(f"{name}_part{'f' * (real == 'float32')}", (value,), real) for name in ("real", "imaginary")
    )


def from_parts(re: Expr, im: Expr) -> Expr:
    if re.dtype == "float32":
        return Repack("from_partsf", (re, im), "complex64")
    return Repack("from_parts", (re, im), "complex128")


def reinterpret(value: Expr, dtype: str) -> Expr:
    """Between a float and the unsigned integer of its size."""
    to_bits = {"float32": "f32_bits", "float64": "f64_bits"}
    from_bits = {"float32": "f32_from_bits", "float64": "f64_from_bits"}
    return Repack(to_bits.get(value.dtype) or from_bits.get(dtype, ""), (value,), dtype)


def apply(op: str, *operands: Expr) -> Expr:
    dtype = operands[0].dtype
    if len(operands) != OPS[op].arity or any(operand.dtype != dtype for operand in operands):
        raise TypeError(f"{op} takes {OPS[op].arity} of one dtype, not {[each.dtype for each in operands]}")
    template(op, dtype)
    return Apply(op, operands, OPS[op].result or dtype)


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if condition.dtype != "bool" or if_true.dtype != if_false.dtype:
        raise TypeError(f"cannot select by {condition.dtype} between {if_true.dtype} and {if_false.dtype}")
    if if_true.dtype in COMPLEXES:
        return from_parts(
            *(select(condition, *pair) for pair in zip(parts(if_true), parts(if_false), strict=True))
        )
    return Select(condition, if_true, if_false, if_true.dtype)


def template(op: str, dtype: str) -> str:
    row = OPS[op]
    text = row.integers if dtype in INTEGERS else row.floats if dtype in ("float32", "float64") else None
    if text is None:
        raise TypeError(f"{op} is not defined on {dtype}")
    return text


def arithmetic_type(dtype: str) -> str:
    """The type in which ops on tensors of `dtype` compute."""
    return "float32" if dtype in SMALL_FLOATS else "uint8" if dtype == "bool" else dtype


def children(node: Expr) -> tuple[Expr, ...]:
    match node:
        case Cast():
            return (node.value,)
        case Apply() | Repack():
            return node.operands
        case Select():
            return node.condition, node.if_true, node.if_false
    return ()


def in_order(root: Expr) -> list[Expr]:
    """Every node once, each after its children."""
    seen: dict[Expr, None] = {}
    stack = [root]
    while stack:
        waiting = [child for child in children(stack[-1]) if child not in seen]
        if waiting:
            stack.append(waiting[0])
        else:
            seen[stack.pop()] = None
    return list(seen)


def cost(root: Expr) -> int:
    """The time that one element takes, in units of an element streamed through memory."""
    additions = sum(OPS[node.op].cost for node in in_order(root) if isinstance(node, Apply))
    return 1 + additions // 10
