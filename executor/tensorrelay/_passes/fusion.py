"""Decides when operators' results are launched and in which kernels, and when buffers are freed.

An elementwise result stays *pending* until its token is wanted, another kind of op uses it, or one of its
inputs is about to change. Then it is launched together with the intermediates that have lost their handles.
Fusion comes before resharding, so an intermediate's placement matters only if it is kept.

A reduction or an assignment ends a kernel, but while it is being called its operand still has a handle, as a
kept one would. So it is *staged* until that handle goes, or else until the next op.

Everything here runs under the lock and never waits. Ctrl-C may stop it at any call: each step either commits
with no call in it, or can be done twice.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorrelay._client.client import Client
from tensorrelay._client.token import Token
from tensorrelay._ir.basics import Map
from tensorrelay._ir.placement import Kind, workers_of
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.program import Loop, Program
from tensorrelay._ir.spec import Spec
from tensorrelay._passes import graph
from tensorrelay._passes.buffers import Buffer, Node, Source, Value
from tensorrelay._passes.capture import Capture
from tensorrelay._passes.dispatch import Dispatcher
from tensorrelay._passes.graph import Fused
from tensorrelay._passes.reshard.planner import Planner
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.fused import MAX_OPS

MAX_PENDING = 4096
ALLOWANCE = 256 << 20
"""Bytes of a worker that dropped inputs may hold, beyond what their pending results would."""

Sink = Callable[[Program], Primitive]
"""Gives the primitive that does something with a program's values."""


class Staged(NamedTuple):
    node: Node
    sink: Sink
    output: Spec
    scalars: tuple[Any, ...]


class Fusion:
    def __init__(
        self, client: Client, planner: Planner, dispatcher: Dispatcher, memory_limit: int | None
    ) -> None:
        self.pending: dict[Buffer, Node] = {}
        self.staged: Staged | None = None
        self.garbage: deque[Buffer] = deque()
        """One entry for each handle that has ended."""
        self._client = client
        self._planner = planner
        self._dispatcher = dispatcher
        self._allowance = ALLOWANCE if memory_limit is None else min(ALLOWANCE, memory_limit // 16)
        self._spent: deque[Node] = deque()
        """Nodes that are launched or unwanted, and still count as readers of their sources."""
        self._shared: list[Buffer] = []
        """Values in the kernels just launched that have more than one reader."""
        self._dropped: dict[Buffer, None] = {}
        """The buffers that only pending results keep alive."""
        self._dropped_bytes = 0

    # Operators

    def defer(
        self,
        site: str,
        loop: Loop,
        sources: Sequence[Source],
        output: Buffer,
        spec: Spec,
        capture: Capture | None,
    ) -> None:
        """`output` is a new buffer that has its handle."""
        output.node = self.pending[output] = node = self._node(site, loop, sources, output, spec, capture)
        for buffer, _ in sources:
            if buffer is not None:
                buffer.readers[node] = None
                if buffer.parts is not None:
                    for part in buffer.parts.values():
                        part.readers[node] = None

    def stage(
        self,
        site: str,
        loop: Loop,
        source: Value,
        values: Spec,
        sink: Sink,
        output: Value,
        capture: Capture | None,
        *scalars: Any,
    ) -> None:
        """Ends a kernel in `output`. `values` has the shape and the placement at which it runs."""
        node = self._node(site, loop, (source,), output[0], values, capture)
        staged, readers = Staged(node, sink, output[1], scalars), [source[0], *source[0].leaves]
        self.staged = staged
        output[0].handles += 1
        for buffer in readers:
            buffer.readers[node] = None
        self.collect_garbage()

    def _node(
        self,
        site: str,
        loop: Loop,
        sources: Sequence[Source],
        output: Buffer,
        spec: Spec,
        capture: Capture | None,
    ) -> Node:
        node = Node(site, loop, sources, output, spec, capture)
        if capture is not None:
            capture.note_task(site)
        for buffer, view in sources:
            if buffer is None:
                continue
            if (operand := buffer.node) is not None:
                # In a kernel that runs elsewhere, all of its inputs would move in place of its result.
                is_cheap = view is spec or operand.inputs == 1 or _lies_near(view, spec)
                if view is operand.spec and operand.capture is capture and is_cheap:
                    node.size += operand.size
                    node.inputs += operand.inputs
                    continue
                self.collect_garbage()
                self._launch_all((operand,))
            node.inputs += 1
        if node.size > MAX_OPS or len(self.pending) >= MAX_PENDING:
            self._shorten(node)
        return node

    def _shorten(self, node: Node) -> None:
        self.collect_garbage()
        if len(self.pending) >= MAX_PENDING:
            oldest = next(iter(self.pending.values()))
            self.unstage()
            self._launch_all([oldest] if oldest.output.handles else graph.kept_above(oldest.output))
        while (size := len(graph.beneath((node,)))) > MAX_OPS:
            self._launch_all((max(node.operands(), key=lambda operand: operand.size),))
        node.size, node.inputs = size, min(node.inputs, 2)

    # Other ops

    def before(
        self, uses: Iterable[Buffer], writes: Iterable[Buffer] = (), *, allocates: bool = False
    ) -> None:
        """Launches whatever must come before an op on these. What it writes is among its `uses`."""
        self.collect_garbage()
        self.unstage()
        for buffer in uses:
            if buffer.node is not None:
                self._launch_all((buffer.node,))
        for buffer in writes:
            if buffer.readers or buffer.parts is not None:
                self._launch_all(graph.kept_above(buffer))
        # The op may need the memory that dropped inputs would have given back by now.
        if allocates and self._dropped_bytes > self._allowance:
            self._launch_all(self._holding_dropped())

    def flush(self) -> None:
        self.collect_garbage()
        self.unstage()
        self._launch_all(node for node in self.pending.values() if node.output.handles)

    def unstage(self) -> None:
        if (staged := self.staged) is not None:
            if staged.node.output.node is not None:
                self._launch_all((staged.node.output.node,))
            self._launch_all(graph.kept_above(staged.node.output))
            self._launch(staged.node, staged)
            self._launch_all(())

    # Launching

    def _launch_all(self, nodes: Iterable[Node]) -> None:
        waiting = [*nodes]
        while True:
            for node in waiting:
                if node.output.node is node:
                    self._launch(node, None)
            self._release()
            if not self._shared:
                return
            # What shares an intermediate with a launched kernel goes now, or a loop's kernels would grow.
            shared, self._shared = self._shared, []
            waiting = [node for buffer in shared if buffer.node for node in graph.kept_above(buffer)]

    def _launch(self, node: Node, staged: Staged | None) -> None:
        client, output = self._client, node.output
        if client.table.outside and node.capture is None:
            self._cut_at_externals(node, assigns=staged is not None and staged.sink is Map)
        while (fused := Fused(node)).first is not None:
            self._launch(fused.first, None)
        buffers, specs = [], []
        for buffer, spec in fused.inputs:
            buffers.append(buffer)
            specs.append(spec)
        buffers.append(output)
        specs.append(node.spec if staged is None else staged.output)
        primitive = (Map if staged is None else staged.sink)(tuple(fused.program))
        plan = self._planner.plan(node.site, primitive, specs, buffers, 1)
        scalars = fused.scalars if staged is None else (*fused.scalars, *staged.scalars)
        self._shared += fused.shared
        tokens: list[Token[Any]] = []
        try:
            if client.loop.closed and node.capture is None:
                output.note_write(cancelled := _cancelled(client, node.site), output.mask)
                tokens.append(cancelled)
            else:
                self._dispatcher.run(node.site, plan, buffers, scalars, tokens, node.capture)
        finally:
            if tokens:
                self._spent += (node,)
                if staged is None:
                    output.node = None
                    del self.pending[output]
                else:
                    self.staged = None
                    self.garbage += (output,)
                for token in tokens:
                    token._stands = True

    def _cut_at_externals(self, root: Node, *, assigns: bool) -> None:
        """Keeps an input that waits for the user's ObjectRef from holding up the reading of another.

        A write to that other would wait too, and the user may wait for the write before resolving the ref.
        """
        waiting = [token._id for token, on_ref in self._client.table.outside.items() if on_ref]
        if not waiting:
            return
        since, nodes = min(waiting), graph.beneath((root,))
        queues = [self._client.pool.queues[worker] for worker in root.spec.layouts]
        if assigns and any(each.last_op >= since and each.submitted > each.settled for each in queues):
            # The target may wait too, behind a reader as well as a writer, and readers are not recorded.
            inputs = {buffer for node in nodes for buffer, _ in node.sources if buffer and not buffer.node}
            if inputs != {root.output}:
                for operand in root.operands():
                    self._launch(operand, None)
                return
        held: dict[Node, set[Buffer]] = {}
        for node in nodes:
            held[node] = set()
            for buffer, _ in node.sources:
                if buffer is not None and buffer.node is not None:
                    held[node] |= held[buffer.node]
                elif buffer is not None:
                    writers = map(buffer.writer, workers_of(buffer.mask))
                    if any(token and not token._done and token._id >= since for token in writers):
                        held[node].add(buffer)
        for node in held:
            for operand in node.operands():
                if held[operand] != held[node] and operand.output.node is operand:
                    self._launch(operand, None)

    # Lifetime

    def collect_garbage(self) -> None:
        garbage = self.garbage
        while True:
            while garbage:
                buffer = garbage[0]
                if buffer.handles == 1 and not (buffer.readers and buffer.node):
                    self._abandon(buffer)
                buffer.handles -= 1
                del garbage[0]
                if buffer.mirrors:
                    self._unlink(buffer)
            if self._spent or self.staged or self._dropped:
                self._tidy()
            if not garbage:
                return

    def _abandon(self, buffer: Buffer) -> None:
        """Its last handle is going."""
        if not buffer.readers:
            self._free(buffer)
        elif buffer.node is None and buffer not in self._dropped:
            self._dropped[buffer] = None
            self._dropped_bytes += buffer.nbytes

    def _unlink(self, buffer: Buffer) -> None:
        for mirror in [mirror for mirror in buffer.mirrors if mirror in mirror.base[0].mirrors]:
            if not mirror.is_needed:
                for end, _ in mirror.copy, mirror.base:
                    for each in (*end.leaves, end):
                        each.mirrors = tuple(other for other in each.mirrors if other is not mirror)
                self.garbage.append(mirror.base[0])

    def _tidy(self) -> None:
        self._release()
        if (staged := self.staged) is not None:
            if not any(node.output.handles for node in graph.beneath(staged.node.operands())):
                self.unstage()
        elif self._dropped_bytes > self._allowance:
            readers = self._holding_dropped()
            if self._dropped_bytes > self._allowance + sum(node.spec.shard_bytes for node in readers):
                self._launch_all(readers)

    def _holding_dropped(self) -> dict[Node, None]:
        return {node: None for buffer in self._dropped for node in graph.kept_above(buffer)}

    def _release(self) -> None:
        spent = self._spent
        while spent:
            node = spent[0]
            for buffer, _ in node.sources:
                if buffer is not None:
                    buffer.readers.pop(node, None)
                    if buffer.parts is not None:
                        for part in buffer.parts.values():
                            part.readers.pop(node, None)
                    if not (buffer.readers or buffer.handles):
                        self._free(buffer)
            del spent[0]

    def _free(self, buffer: Buffer) -> None:
        if buffer.node is not None:
            self._spent += (buffer.node,)
            buffer.node, buffer.freed = None, True
            del self.pending[buffer]
        elif not buffer.freed:
            parts = () if buffer.parts is None else [*buffer.parts.values()]
            if parts:
                self._client.loop.wake()
            else:
                self._client.commands.free(buffer.id, buffer.mask)
            buffer.freed = True
            self.garbage += parts
            if buffer in self._dropped:
                self._dropped_bytes -= buffer.nbytes
                del self._dropped[buffer]


def _lies_near(operand: Spec, result: Spec) -> bool:
    """Whether at most an edge of the operand has to travel."""
    own, other = operand.placement, result.placement
    if own.axis is None or other.axis is None:
        return own.kind is Kind.REPLICATED or own.workers == other.workers
    return own.workers == other.workers and own.axis - len(operand.shape) == other.axis - len(result.shape)


def _cancelled(client: Client, site: str) -> Token[None]:
    token: Token[None] = Token.finished(client, site)
    token._failure = Failure.cancelled(0, site, "was cancelled: its executor closed")
    return token
