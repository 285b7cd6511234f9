"""Walks the pending elementwise ops, and collects those that make one fused kernel."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensorrelay._ir.program import A_SCALAR, FIRST_INPUT
from tensorrelay._passes.buffers import Buffer, Node
from tensorrelay_workers.protocol.fused import MAX_INPUTS, MAX_SCALARS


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
    waiting, seen = [node for leaf in buffer.leaves for node in leaf.readers], set()
    while waiting:
        node = waiting.pop()
        if node.output.node is node and node not in seen:
            seen.add(node)
            if node.output.handles:
                yield node
            else:
                waiting += node.output.readers


class Fused:
    """A node and all that is pending beneath it, unless `first` says what to launch before trying again."""

    __slots__ = ("first", "inputs", "nodes", "program", "scalars", "shared")

    def __init__(self, root: Node) -> None:
        self.nodes: dict[Node, int] = {}
        self.inputs: dict[Any, int] = {}
        self.scalars: list[Any] = []
        self.program: list[tuple[Any, ...]] = []
        self.shared: list[Buffer] = []
        """The intermediates that have more than one reader."""
        self.first: Node | None = None
        self._visit(root)

    def _visit(self, node: Node) -> None:
        nodes, inputs = self.nodes, self.inputs
        for buffer, _ in node.sources:
            if buffer is not None and (operand := buffer.node) is not None and operand not in nodes:
                if buffer.handles:
                    # Left pending, a result that a loop carries would give each iteration a longer kernel.
                    self.first = operand
                else:
                    if len(buffer.readers) > 1:
                        self.shared.append(buffer)
                    self._visit(operand)
                if self.first is not None:
                    return
        row: tuple[Any, ...] = (node.loop,)
        for source in node.sources:
            buffer = source[0]
            if buffer is None:
                self.scalars.append(source[1])
                row += (A_SCALAR,)
            elif buffer.node is not None:
                row += (nodes[buffer.node],)
            else:
                row += (inputs.setdefault(source, FIRST_INPUT - len(inputs)),)
        if len(inputs) > MAX_INPUTS or len(self.scalars) > MAX_SCALARS:
            self.first = max(nodes, key=lambda fitting: fitting.size)
        else:
            nodes[node] = len(nodes)
            self.program.append(row)
