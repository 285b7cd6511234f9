"""A fused kernel's elementwise program, and the expression trees that are turned into one."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorrelay._ir.spec import Spec
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.fused import INPUT, POSITION, SCALAR, SEQUENCES, Node

A_SCALAR = -1
FIRST_INPUT = -2

_APPROXIMATE = frozenset(
    "exp expm1 log log1p log2 log10 logaddexp pow hypot "  # noqa: SIM905
    "sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh "
    "exp2 logaddexp2 cbrt erf erfc expit".split()
)
"""The ops that each back end computes with a math library of its own."""
_USE_HYPOT = ("abs", "sign", "sqrt")
"""For complex operands."""


class Loop:
    """An elementwise op at its dtypes, as NumPy calls it. `loop` gives one object for each."""

    __slots__ = ("dtype", "op", "pairs", "takes")

    def __init__(self, op: str, dtype: str, takes: tuple[str, ...], pairs: tuple[int, ...] = ()) -> None:
        self.op = op
        self.dtype = DType.named(dtype)
        self.takes = tuple(map(DType.named, takes))
        self.pairs = pairs
        """Where a complex scalar stands among its operands. That counts as two, one for each part."""


loop = functools.cache(Loop)


@functools.cache
def casting(dtype: str) -> Loop:
    return loop("astype", dtype, (dtype,))


Program: TypeAlias = tuple[tuple[Any, ...], ...]
"""Nodes in order. Each is a `Loop`, then for each operand an earlier node's position, A_SCALAR for the next
scalar, or an input counted down from FIRST_INPUT."""


class Ref(NamedTuple):
    """A tensor within a plan: an operand of the op, or a temporary."""

    slot: int
    spec: Spec

    def viewed(self, spec: Spec) -> "Ref":
        return Ref(self.slot, spec)


class Arg(NamedTuple):
    """Within a plan, one of the scalars that the op is given each time."""

    position: int


class Expr:
    """A loop on other expressions, `Ref`s and scalars."""

    __slots__ = ("loop", "operands")

    def __init__(self, loop: Loop, *operands: Any) -> None:
        self.loop = loop
        self.operands = operands

    @staticmethod
    def of(op: str, dtype: str, *operands: Any) -> "Expr":
        """An op that takes and gives one dtype."""
        return Expr(loop(op, dtype, (dtype,) * len(operands)), *operands)

    @staticmethod
    def test(op: str, dtype: str, *operands: Any) -> "Expr":
        return Expr(loop(op, "bool", (dtype,) * len(operands)), *operands)

    @staticmethod
    def where(dtype: str, condition: Any, chosen: Any, otherwise: Any) -> "Expr":
        return Expr(loop("where", dtype, ("bool", dtype, dtype)), condition, chosen, otherwise)

    @staticmethod
    def expanded(program: Program, inputs: Sequence[Ref]) -> "Expr":
        """The program as a tree, whose scalars are the op's first ones."""
        nodes: list[Expr] = []
        scalars = map(Arg, range(scalar_count(program)))
        for each, *sources in program:
            operands = [
                next(scalars) if at == A_SCALAR else nodes[at] if at >= 0 else inputs[FIRST_INPUT - at]
                for at in sources
            ]
            nodes.append(Expr(each, *operands))
        return nodes[-1]

    def flattened(self) -> tuple[Program, list[Ref], list[Any]]:
        """The program, with its inputs and its scalars."""
        nodes: dict[Expr, tuple[Any, ...]] = {}
        inputs: dict[Ref, int] = {}
        scalars: list[Any] = []

        def position(operand: Any) -> int:
            if isinstance(operand, Expr):
                return list(nodes).index(operand)
            if isinstance(operand, Ref):
                return inputs.setdefault(operand, FIRST_INPUT - len(inputs))
            scalars.append(operand)
            return A_SCALAR

        def visit(expr: Expr) -> None:
            for operand in expr.operands:
                if isinstance(operand, Expr) and operand not in nodes:
                    visit(operand)
            nodes[expr] = (expr.loop, *map(position, expr.operands))

        visit(self)
        return tuple(nodes.values()), list(inputs), scalars


def scalar_count(program: Program) -> int:
    return sum(node[1:].count(A_SCALAR) for node in program)


def is_approximate(program: Program) -> bool:
    return any(
        each.op in _APPROXIMATE or (each.op in _USE_HYPOT and each.takes[0].is_complex)
        for each, *_ in program
    )


@functools.lru_cache(1024)
def position_inputs(program: Program) -> frozenset[int]:
    """Those of its inputs that have no memory. See `Spec.positions`."""
    return frozenset(FIRST_INPUT - node[1] for node in program if node[0].op in SEQUENCES)


@functools.lru_cache(1024)
def nodes(program: Program, dtypes: tuple[str, ...]) -> tuple[Node, ...]:
    """The program as it travels, for inputs of these dtypes."""
    counted = position_inputs(program)
    order = sorted(range(len(dtypes)), key=counted.__contains__)
    rows = [Node(POSITION if at in counted else INPUT, dtypes[at]) for at in order]
    places: list[int] = []
    for each, *sources in program:
        operands = []
        for source, takes in zip(sources, each.takes, strict=True):
            if source == A_SCALAR:
                operands.append(len(rows))
                rows.append(
                    Node(
                        SCALAR, "float64" if takes.is_inexact else "uint64" if takes == "uint64" else "int64"
                    )
                )
            else:
                operands.append(places[source] if source >= 0 else order.index(FIRST_INPUT - source))
        dtypes_taken = [*each.takes]
        for at in reversed(each.pairs):
            rows.append(Node("complex", "complex128", (*operands[at : at + 2],), ("float64", "float64")))
            operands[at : at + 2] = [len(rows) - 1]
            del dtypes_taken[at]
        # Leaving out a needless cast gives a result one kernel, whether it is new or is assigned.
        if not (
            each.op == "astype"
            and operands[0] == len(rows) - 1
            and rows[-1].op != SCALAR
            and rows[-1].dtype == each.dtype
        ):
            rows.append(Node(each.op, each.dtype, tuple(operands), tuple(dtypes_taken)))
        places.append(len(rows) - 1)
    return tuple(rows)
