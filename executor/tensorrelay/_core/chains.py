"""Elementwise ops that have not been launched: how they refer to each other, and the kernel of a chain."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorrelay._core.capture import Capture
from tensorrelay._core.handle import Buffer
from tensorrelay_workers.protocol.chain import INPUT, MAX_INPUTS, MAX_SCALARS, SCALAR, Link
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature

Source: TypeAlias = tuple[Buffer | None, Any]
"""A tensor's buffer and layout, or None and a scalar."""

_A_SCALAR = -1


class Rule:
    """An op at its dtypes. `rule` gives one object for each, which makes a chain quick to hash."""

    __slots__ = ("dtype", "op", "takes")

    def __init__(self, op: str, dtype: str, takes: tuple[str, ...]) -> None:
        self.op = op
        self.dtype = dtype
        self.takes = takes


rule = functools.cache(Rule)


class Sink(NamedTuple):
    """What becomes of a chain's values."""

    kind: str = "chain"
    op: str | None = None
    axes: Shape = ()
    """Those that are reduced."""
    unfinished: bool = False
    """Whether the output gets the reduction's totals, a row each, in place of its answers."""


STORE = Sink()


class Node:
    """A source that is pending is the whole of its buffer: a view of one is launched before it is used."""

    __slots__ = ("capture", "layout", "output", "rule", "site", "size", "sources", "used")

    def __init__(
        self, site: str, rule: Rule, sources: Sequence[Source], output: Buffer, layout: Layout, size: int
    ) -> None:
        self.site = site
        self.rule = rule
        self.sources = sources
        self.output = output
        self.layout = layout
        self.size = size
        """No fewer than the ops of its chain."""
        self.capture: Capture | None = None
        self.used = False
        """Whether a launched chain has computed it already, so that it goes into no other."""

    def operands(self) -> list["Node"]:
        return [buffer.node for buffer, _ in self.sources if buffer is not None and buffer.node is not None]


def beneath(nodes: Sequence[Node]) -> dict[Node, None]:
    """These and every pending op that they read, each after its operands."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for operand in node.operands():
                visit(operand)
            seen[node] = None

    for node in nodes:
        visit(node)
    return seen


def kept_above(buffer: Buffer) -> Iterator[Node]:
    """The nearest pending results that read the buffer and that the user holds."""
    waiting, seen = [*buffer.readers], set()
    while waiting:
        node = waiting.pop()
        if node.output.node is node and node not in seen:
            seen.add(node)
            if node.output.handles:
                yield node
            else:
                waiting += node.output.readers


class Chain:
    """A node and all that is pending beneath it, unless `first` says what to launch before trying again."""

    __slots__ = ("first", "inputs", "nodes", "scalars", "shared", "steps", "unkept")

    def __init__(self, root: Node, unkept: Buffer | None) -> None:
        self.unkept = unkept
        """Counts as having no handle."""
        self.nodes: dict[Node, int] = {}
        self.inputs: dict[Any, int] = {}
        self.scalars: list[Any] = []
        self.steps: list[tuple[Any, ...]] = []
        """A rule, then for each operand its step, _A_SCALAR, or an input counted down from below that."""
        self.shared: list[Buffer] = []
        """The intermediates that have more than one reader."""
        self.first: Node | None = None
        self._visit(root)

    def _visit(self, node: Node) -> None:
        nodes, inputs = self.nodes, self.inputs
        for buffer, _ in node.sources:
            if buffer is not None and (operand := buffer.node) is not None and operand not in nodes:
                if buffer.handles and buffer is not self.unkept:
                    # Left pending, a result that a loop carries would give each turn a longer kernel.
                    self.first = operand
                else:
                    if len(buffer.readers) > 1:
                        self.shared.append(buffer)
                    self._visit(operand)
                if self.first is not None:
                    return
        step: tuple[Any, ...] = (node.rule,)
        for source in node.sources:
            buffer = source[0]
            if buffer is None:
                self.scalars.append(source[1])
                step += (_A_SCALAR,)
            elif buffer.node is not None:
                step += (nodes[buffer.node],)
            else:
                step += (inputs.setdefault(source, _A_SCALAR - 1 - len(inputs)),)
        if len(inputs) > MAX_INPUTS or len(self.scalars) > MAX_SCALARS:
            self.first = max(nodes, key=lambda fitting: fitting.size)
        else:
            nodes[node] = len(nodes)
            self.steps.append(step)


@functools.lru_cache(4096)
def signature(
    sink: Sink,
    steps: tuple[tuple[Any, ...], ...],
    inputs: tuple[Layout, ...],
    aliases: tuple[int, ...],
    shape: Shape,
    output: Layout,
) -> bytes:
    """`shape` is that of the chain's values."""
    order = (*(axis for axis in range(len(shape)) if axis not in sink.axes), *sink.axes)
    layouts = [layout.broadcast_to(shape).permute(order) for layout in inputs]
    operands = [Operand("input", READ, aliases[at], layout) for at, layout in enumerate(layouts)]
    if sink.kind == "reduce":
        kept = tuple(shape[axis] for axis in order[: len(shape) - len(sink.axes)])
        output = output if sink.unfinished else Layout.dense(output.dtype, kept)
    else:
        output = output.permute(order)
    params: dict[str, Any] = {"links": _links(steps, inputs)}
    if sink.kind != "chain":
        params["reduced"] = len(sink.axes)
    if sink.op is not None:
        params["op"] = sink.op
    if sink.unfinished:
        params["unfinished"] = True
    return Signature(sink.kind, (*operands, Operand("output", WRITE, aliases[-1], output)), params).pack()


def _links(steps: Sequence[tuple[Any, ...]], inputs: Sequence[Layout]) -> list[Link]:
    links = [Link(INPUT, layout.dtype) for layout in inputs]
    places: list[int] = []
    for each, *sources in steps:
        operands = []
        for source, takes in zip(sources, each.takes, strict=True):
            if source == _A_SCALAR:
                operands.append(len(links))
                links.append(
                    Link(SCALAR, "float64" if takes in FLOATS else "uint64" if takes == "uint64" else "int64")
                )
            else:
                operands.append(places[source] if source >= 0 else _A_SCALAR - 1 - source)
        # So that a result has one kernel, whether it goes to a new tensor or is assigned to an old one.
        if not (
            each.op == "astype"
            and operands[0] == len(links) - 1
            and links[-1].op != SCALAR
            and links[-1].dtype == each.dtype
        ):
            links.append(Link(each.op, each.dtype, tuple(operands), each.takes))
        places.append(len(links) - 1)
    return links
