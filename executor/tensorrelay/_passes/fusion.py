"""Decides when operators' results are launched and in which kernels.

An elementwise result stays *pending* until its token is wanted, another kind of op uses it, or one of its
inputs is about to change. Then it is launched together with the intermediates that have lost their handles.
Fusion comes before resharding, so an intermediate's placement matters only if it is kept.

A reduction, an assignment or a concatenation ends a kernel, but during the call its operand still has a
handle, as a kept one would. So it is *staged* until that handle goes, or else until the next op.

Everything here runs under the lock and never waits. Ctrl-C may stop it at any call: each step either commits
with no call in it, or can be done twice.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tensorrelay._client.client import Client
from tensorrelay._client.token import Token
from tensorrelay._ir.basics import Map
from tensorrelay._ir.instruction import Plan
from tensorrelay._ir.placement import Kind, workers_of
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.program import Program
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.windows import shifts_of
from tensorrelay._passes import graph
from tensorrelay._passes.buffers import Buffer, Node
from tensorrelay._passes.capture import Capture
from tensorrelay._passes.graph import Fused
from tensorrelay._passes.lifetimes import Lifetimes
from tensorrelay._passes.reshard.planner import Planner
from tensorrelay_workers.protocol.fused import MAX_OPS

MAX_PENDING = 4096
ALLOWANCE = 256 << 20
"""Bytes of a worker that dropped inputs may hold, beyond what their pending results would."""

Sink = Callable[[Program], Primitive]
"""Gives the primitive that does something with a program's values."""


class Outlet(Protocol):
    """Where instructions go: the dispatcher, or what writes down a template."""

    def run(
        self,
        site: str,
        plan: Plan,
        buffers: Sequence[Buffer],
        scalars: Any,
        tokens: list[Token[Any]],
        capture: Capture | None,
        /,
    ) -> None: ...

    def free(self, buffer: Buffer) -> None: ...


@dataclass(slots=True)
class Staged:
    node: Node
    sink: Sink
    output: Spec
    scalars: Sequence[Any]


class Fusion:
    def __init__(self, client: Client, planner: Planner, outlet: Outlet, memory_limit: int | None) -> None:
        self.pending: dict[Buffer, Node] = {}
        self.staged: Staged | None = None
        self.lifetimes = Lifetimes(self.pending, outlet.free, client.loop.wake)
        self.garbage = self.lifetimes.garbage
        self._client = client
        self._planner = planner
        self._outlet = outlet
        self._outside: Mapping[Token[Any], bool] = client.table.outside
        self._memory_limit = memory_limit
        self._allowance = ALLOWANCE if memory_limit is None else min(ALLOWANCE, memory_limit // 16)
        peers = (queue.peer for queue in client.pool.queues)
        self._capacity = min((peer.capacity for peer in peers if peer and peer.capacity), default=None)
        self._shared: list[Buffer] = []
        """Values in the kernels just launched that have more than one reader."""

    # Operators

    def defer(self, node: Node) -> None:
        """The node's output is a new buffer that has its handle."""
        self._join(node)
        output = node.output
        output.node = self.pending[output] = node
        for buffer, _ in node.sources:
            if buffer is not None:
                buffer.readers[node] = None
                if buffer.parts is not None:
                    for part in buffer.parts.values():
                        part.readers[node] = None

    def stage(self, node: Node, sink: Sink, output: Spec, scalars: Sequence[Any] = ()) -> None:
        """Ends a kernel in the node's output. The node has no scalars, and the spec at which it runs."""
        self._join(node)
        readers, is_fused = list[Buffer](), False
        for source, _ in node.sources:
            assert source is not None
            readers += (source,) if source.parts is None else (source, *source.leaves)
            is_fused |= source.node is not None
        self.staged = Staged(node, sink, output, scalars)
        node.output.handles += 1
        for buffer in readers:
            buffer.readers[node] = None
        if not is_fused:
            self.unstage()

    def supersede(self, output: Buffer, source: Buffer) -> bool:
        """An in-place op on a pending result, which then only grows. False if it cannot be done so.

        The two buffers trade their nodes, so `source`, whose handle is about to end, has the old values.
        """
        old, new = output.node, source.node
        if old is None or new is None or old.capture is not new.capture or output.replicas or output.mirrors:
            return False
        readers, none = output.readers, source.readers
        changes = [
            (node, [(source if buffer is output else buffer, item) for buffer, item in node.sources])
            for node in readers
        ]

        def trade() -> None:
            for node, sources in changes:
                node.sources = sources
            old.output, new.output, output.readers, source.readers = source, output, none, readers
            output.node = self.pending[output] = new
            source.node = self.pending[source] = old

        try:
            trade()
        except BaseException:
            trade()
            raise
        return True

    def _join(self, node: Node) -> None:
        """Counts the pending operands that go into the node's kernel, and launches any others."""
        spec, capture = node.spec, node.capture
        if capture is not None:
            capture.note_task(node.site)
        for buffer, view in node.sources:
            if buffer is None:
                continue
            if (operand := buffer.node) is not None:
                # In a kernel that runs elsewhere, all of its inputs would move in place of its result.
                is_cheap = view is spec or operand.inputs <= 1 or _lies_near(view, spec)
                if view is operand.spec and operand.capture is capture and is_cheap:
                    node.size += operand.size
                    node.inputs += operand.inputs
                    continue
                self.collect_garbage()
                self._launch_all((operand,))
            node.inputs += view.placement.kind is not Kind.REPLICATED
        if node.size > MAX_OPS or len(self.pending) >= MAX_PENDING:
            self._shorten(node)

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
        if self.garbage:
            self.collect_garbage()
        if self.staged:
            self.unstage()
        for buffer in uses:
            if buffer.node is not None:
                self._launch_all((buffer.node,))
        for buffer in writes:
            if buffer.readers or buffer.parts is not None:
                self._launch_all(graph.kept_above(buffer))
        # The op may need the memory that dropped inputs would have given back by now.
        if allocates and self.lifetimes.dropped_bytes > self._allowance:
            self._launch_all(self._holding_dropped())

    def prepare_for(self, plan: Plan, buffers: Sequence[Buffer]) -> None:
        """`before`, for an op that has been planned."""
        if self.pending or self.staged:
            written = [buffers[at] for at in plan.writes]
            self.before(buffers, written, allocates=bool(written or plan.results))
        elif self.garbage:
            self.collect_garbage()

    def run(
        self, site: str, plan: Plan, buffers: Sequence[Buffer], scalars: Any, capture: Capture | None
    ) -> list[Token[Any]]:
        tokens: list[Token[Any]] = []
        self.prepare_for(plan, buffers)
        self._outlet.run(site, plan, buffers, scalars, tokens, capture)
        return tokens

    def flush(self) -> None:
        self.collect_garbage()
        self.unstage()
        self._launch_all(node for node in self.pending.values() if node.output.handles)

    def launch_small(self, nodes: Iterable[Node]) -> None:
        """Those that the user holds, if they are so small that even MAX_PENDING would fit the allowance."""
        most = self._allowance // MAX_PENDING
        self._launch_all(node for node in nodes if node.output.handles and node.spec.shard_bytes <= most)

    def unstage(self) -> None:
        if (staged := self.staged) is not None:
            output = staged.node.output
            if output.node is not None:
                self._launch_all((output.node,))
            if self.pending and (output.readers or output.parts is not None):
                self._launch_all(graph.kept_above(output))
            self._launch(staged.node, staged)
            self._launch_all(())

    # Launching

    def _launch_all(self, nodes: Iterable[Node]) -> None:
        waiting = [*nodes]
        while True:
            for node in waiting:
                if node.output.node is node:
                    self._launch(node, None)
            if self.lifetimes.spent:
                self.lifetimes.release()
            if not self._shared:
                return
            # What shares an intermediate with a launched kernel goes now, or a loop's kernels would grow.
            shared, self._shared = self._shared, []
            waiting = [node for buffer in shared if buffer.node for node in graph.kept_above(buffer)]

    def _launch(self, node: Node, staged: Staged | None) -> None:
        output = node.output
        if self._outside and node.capture is None:
            self._cut_at_externals(node, assigns=staged is not None and staged.sink is Map)
        while (fused := Fused(node, self._capacity)).first is not None:
            self._launch(fused.first, None)
        buffers, specs = fused.buffers, fused.specs
        buffers.append(output)
        primitive: Primitive
        if staged is None:
            specs.append(node.spec)
            primitive = Map(fused.program)
        else:
            specs.append(staged.output)
            primitive = staged.sink(fused.program)
            fused.scalars += staged.scalars
        count = len(fused.scalars) if node.capture is None else None
        plan = self._planner.plan(node.site, primitive, specs, buffers, 1, scalars=count)
        if plan.takes_shifts:
            fused.scalars += shifts_of(*specs)
        self._shared += fused.shared
        tokens: list[Token[Any]] = []
        try:
            self._outlet.run(node.site, plan, buffers, fused.scalars, tokens, node.capture)
        finally:
            if tokens:
                self.lifetimes.spent += (node,)
                if staged is None:
                    output.node = None
                    del self.pending[output]
                else:
                    self.staged = None
                    output.handles -= 1
                    if not output.handles or output.mirrors:
                        self.garbage += (output,)
                for token in tokens:
                    token._stands = True

    def _cut_at_externals(self, root: Node, *, assigns: bool) -> None:
        """Keeps an input that waits for the user's ObjectRef from holding up the reading of another.

        A write to that other would wait too, and the user may wait for the write before resolving the ref.
        """
        waiting = [token._id for token, on_ref in self._outside.items() if on_ref]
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

    # Templates

    def blank(self, outlet: Outlet) -> "Fusion":
        """Another that decides as this does while no op waits for an ObjectRef, with nothing pending."""
        other = Fusion(self._client, self._planner, outlet, self._memory_limit)
        other._outside, other._capacity = {}, self._capacity
        return other

    def replace(self, ended: Iterable[Node], added: Sequence[Node], staged: Staged | None) -> None:
        """Takes over what a template leaves pending. It launches and frees nothing, and can be done twice."""
        for node in ended:
            for buffer, _ in node.sources:
                if buffer is not None:
                    buffer.readers.pop(node, None)
                    for part in buffer.parts.values() if buffer.parts else ():
                        part.readers.pop(node, None)
            if node.output.node is node:
                node.output.node = None
                del self.pending[node.output]
        for node in added:
            node.output.node = self.pending[node.output] = node
        for node in (*added, staged.node) if staged else added:
            for buffer, _ in node.sources:
                if buffer is not None:
                    buffer.readers[node] = None
                    for part in buffer.parts.values() if buffer.parts else ():
                        part.readers[node] = None
        if staged is not None and self.staged is None:
            self.staged = staged
            staged.node.output.handles += 1

    # When handles end

    def collect_garbage(self) -> None:
        garbage, lifetimes = self.garbage, self.lifetimes
        while True:
            if garbage:
                lifetimes.sweep()
            if lifetimes.spent or self.staged or lifetimes.dropped_bytes > self._allowance:
                self._tidy()
            if not garbage:
                return

    def _tidy(self) -> None:
        self.lifetimes.release()
        if (staged := self.staged) is not None:
            if not graph.reads_a_kept_result(staged.node):
                self.unstage()
        elif self.lifetimes.dropped_bytes > self._allowance:
            readers = self._holding_dropped()
            if self.lifetimes.dropped_bytes > self._allowance + sum(
                node.spec.shard_bytes for node in readers
            ):
                self._launch_all(readers)

    def _holding_dropped(self) -> dict[Node, None]:
        return {node: None for buffer in self.lifetimes.dropped for node in graph.kept_above(buffer)}


def _lies_near(operand: Spec, result: Spec) -> bool:
    """Whether at most an edge of the operand has to travel."""
    own, other = operand.placement, result.placement
    if own.axis is None or other.axis is None:
        return own.kind is Kind.REPLICATED or own.workers == other.workers
    return own.workers == other.workers and own.axis - len(operand.shape) == other.axis - len(result.shape)
