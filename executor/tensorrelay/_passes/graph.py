"""Walks the pending elementwise ops, and collects those that make one fused kernel."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensorrelay._ir.program import A_SCALAR, FIRST_INPUT, Program
from tensorrelay._ir.spec import Spec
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
    waiting, seen = [*buffer.readers], set()
    for part in () if buffer.parts is None else buffer.parts.values():
        waiting += part.readers
    while waiting:
        node = waiting.pop()
        if node.output.node is node and node not in seen:
            seen.add(node)
            if node.output.handles:
                yield node
            else:
                waiting += node.output.readers


def reads_a_kept_result(root: Node) -> bool:
    """Whether the user holds any pending result beneath it."""
    waiting, seen = [root], set[Buffer]()
    for node in waiting:
        for buffer, _ in node.sources:
            if buffer is not None and buffer.node is not None:
                if buffer.handles:
                    return True
                if buffer not in seen:
                    seen.add(buffer)
                    waiting.append(buffer.node)
    return False


class Fused:
    """A node and all that is pending beneath it, unless `first` says what to launch before trying again."""

    __slots__ = (
        "_capacity",
        "_inputs",
        "_nodes",
        "_output",
        "buffers",
        "first",
        "program",
        "scalars",
        "shared",
        "specs",
    )

    def __init__(self, root: Node, capacity: int | None) -> None:
        """`capacity` is the memory of workers that spill, which hold more tensors than one kernel can use."""
        self._capacity, self._output = capacity, root.output
        self._nodes: dict[Node, int] = {}
        self._inputs: dict[Any, int] = {}
        self.buffers: list[Buffer] = []
        self.specs: list[Spec] = []
        self.scalars: list[Any] = []
        self.program: Program = ()
        self.shared: list[Buffer] = []
        """The intermediates that have more than one reader."""
        self.first = self._visit(root)

    def _visit(self, node: Node) -> Node | None:
        nodes, inputs = self._nodes, self._inputs
        for buffer, _ in node.sources:
            if buffer is not None and (operand := buffer.node) is not None and operand not in nodes:
                # Left pending, a result that a loop carries would give each iteration a longer kernel.
                if (first := operand if buffer.handles else self._visit(operand)) is not None:
                    return first
                if len(buffer.readers) > 1:
                    self.shared.append(buffer)
        row: tuple[Any, ...] = (node.loop,)
        for source in node.sources:
            buffer, spec = source
            if buffer is None:
                self.scalars.append(spec)
                row += (A_SCALAR,)
            elif buffer.node is not None:
                row += (nodes[buffer.node],)
            elif source in inputs:
                row += (inputs[source],)
            else:
                inputs[source] = position = FIRST_INPUT - len(inputs)
                self.buffers.append(buffer)
                self.specs.append(spec)
                row += (position,)
        if len(inputs) > MAX_INPUTS or len(self.scalars) > MAX_SCALARS:
            return max(nodes, key=lambda fitting: fitting.size)
        if self._capacity and len(inputs) > 2 and (first := self._cut(self._capacity)) is not None:
            return first
        nodes[node] = len(nodes)
        self.program += (row,)
        return None

    def _cut(self, capacity: int) -> Node | None:
        """What to launch first, if the operands so far leave too little room for temporaries."""
        if sum(buffer.nbytes for buffer in {*self.buffers, self._output}) <= capacity * 7 // 8:
            return None
        # Storing a value helps only if an op of two such operands still fits.
        storable = (node for node in self._nodes if 3 * node.output.nbytes <= capacity)
        return max(storable, key=lambda node: node.size, default=None)
