"""Decides when operators' results are launched, and in which kernels.

An elementwise result stays *pending* until its token is wanted, another kind of op uses it, or one of its
inputs is about to change. Then it is launched together with the intermediates that have lost their handles.

A reduction or an assignment ends a chain, but while it is being called its operand still has a handle, as a
kept one would. So it is *staged* until that handle goes, or else until the next op on its worker.

Everything here runs under the driver's lock and never waits. Ctrl-C may stop it at any call: each step either
commits with no call in it, or can be done twice.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorrelay._core import chains
from tensorrelay._core.chains import Chain, Node, Rule, Sink, Source
from tensorrelay._core.handle import Buffer, Handle
from tensorrelay._core.token import Token
from tensorrelay_workers.protocol.chain import MAX_OPS
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.messages import Note

if TYPE_CHECKING:
    from tensorrelay._core.driver import Driver

MAX_PENDING = 4096
ALLOWANCE = 256 << 20
"""Bytes of a worker that dropped inputs may hold, beyond what their pending results would."""


class Staged(NamedTuple):
    node: Node
    sink: Sink
    output: Handle
    scalars: tuple[Any, ...]


class Fusion:
    def __init__(self, driver: "Driver", memory_limit: int | None) -> None:
        self.pending: dict[Buffer, Node] = {}
        self.staged: dict[int, Staged] = {}
        """By worker."""
        self._driver = driver
        self._allowance = ALLOWANCE if memory_limit is None else min(ALLOWANCE, memory_limit // 16)
        self._spent: deque[Node] = deque()
        """Nodes that are launched or unwanted, and still count as readers of their sources."""
        self._shared: list[Buffer] = []
        """Values in the chains just launched that have more than one reader."""
        self._dropped: defaultdict[int, dict[Buffer, int]] = defaultdict(dict)
        """By worker: the bytes of each buffer that only pending results keep alive."""
        self._dropped_bytes: defaultdict[int, int] = defaultdict(int)

    # Operators

    def defer(self, site: str, rule: Rule, sources: Sequence[Source], output: Buffer, layout: Layout) -> None:
        """`output` is a new buffer that has its handle."""
        output.node = self.pending[output] = node = self._node(site, rule, sources, output, layout)
        output.capture = node.capture
        for buffer, _ in sources:
            if buffer is not None:
                buffer.readers[node] = None

    def stage(
        self, site: str, rule: Rule, source: Source, values: Layout, sink: Sink, output: Handle, *scalars: Any
    ) -> None:
        """Ends a chain in `output`. `values` is what `rule` makes of the source."""
        node = self._node(site, rule, (source,), output._buffer, values)
        self.staged[output.worker] = Staged(node, sink, Handle(output._buffer, output._layout), scalars)
        if source[0] is not None:
            source[0].readers[node] = None
        self._driver.collect_garbage()

    def _node(self, site: str, rule: Rule, sources: Sequence[Source], output: Buffer, layout: Layout) -> Node:
        node = Node(site, rule, sources, output, layout, 1)
        if self._driver.captures and (capture := self._driver.capture()) is not None:
            node.capture = capture
            capture.note_task(site)
        for buffer, view in sources:
            if buffer is not None and (operand := buffer.node) is not None:
                whole = view is operand.layout or view == operand.layout
                if whole and not operand.used and operand.capture is node.capture:
                    node.size += operand.size
                else:
                    self._driver.collect_garbage()
                    self._launch_all((operand,))
        if node.size > MAX_OPS or len(self.pending) >= MAX_PENDING:
            self._make_room(node)
        return node

    def _make_room(self, node: Node) -> None:
        self._driver.collect_garbage()
        if len(self.pending) >= MAX_PENDING:
            oldest = next(iter(self.pending.values()))
            self.unstage(oldest.output.lane.index)
            self._launch_all([oldest] if oldest.output.handles else chains.kept_above(oldest.output))
        while (size := len(chains.beneath((node,)))) > MAX_OPS:
            self._launch_all((max(node.operands(), key=lambda operand: operand.size),))
        node.size = size

    # Other ops

    def before(self, uses: Iterable[Handle], writes: Iterable[Handle] = ()) -> None:
        """Launches whatever must come before an op on these. What it writes is among its `uses`."""
        self._driver.collect_garbage()
        for handle in uses:
            if self.staged:
                self.unstage(handle._buffer.lane.index)
            if handle._buffer.node is not None:
                self._launch_all((handle._buffer.node,))
        for handle in writes:
            if handle._buffer.readers:
                self._launch_all(chains.kept_above(handle._buffer))
            # The op may need the memory that dropped inputs would have given back by now.
            if self._dropped_bytes.get(worker := handle._buffer.lane.index, 0) > self._allowance:
                self._launch_all(self._holding_dropped(worker))

    def flush(self) -> None:
        self._driver.collect_garbage()
        for worker in [*self.staged]:
            self.unstage(worker)
        self._launch_all(node for node in self.pending.values() if node.output.handles)

    def hasten(self, worker: int) -> None:
        """Launches a staged reduction whose result is needed within the call that made it.

        Its operand is taken for an intermediate. One that turns out to be kept is computed again.
        """
        if (staged := self.staged.get(worker)) is not None:
            for operand in staged.node.operands():
                operand.used = True
            self._launch(staged.node, staged, staged.node.sources[0][0])
            self._shared.clear()
            self._release()

    def unstage(self, worker: int) -> None:
        if (staged := self.staged.get(worker)) is not None:
            if staged.node.output.node is not None:
                self._launch_all((staged.node.output.node,))
            self._launch_all(chains.kept_above(staged.node.output))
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
            # What shares an intermediate with a launched chain goes now, or a loop's chains would grow.
            shared, self._shared = self._shared, []
            waiting = [node for buffer in shared if buffer.node for node in chains.kept_above(buffer)]

    def _launch(self, node: Node, staged: Staged | None, unkept: Buffer | None = None) -> None:
        driver, output = self._driver, node.output
        if driver.outside and node.capture is None:
            self._cut_at_gates(node, assigns=staged is not None and staged.sink is chains.STORE)
        while (chain := Chain(node, unkept)).first is not None:
            self._launch(chain.first, None)
        buffers, layouts, lost = [], [], None
        for buffer, layout in chain.inputs:
            buffers.append(buffer)
            layouts.append(layout)
            lost = lost or buffer.lane.lost
        buffers.append(output)
        lost = lost or output.lane.lost
        signature = chains.signature(
            chains.STORE if staged is None else staged.sink,
            tuple(chain.steps),
            tuple(layouts),
            tuple(map(buffers.index, buffers)),
            node.layout.shape,
            node.layout if staged is None else staged.output._layout,
        )
        scalars = chain.scalars if staged is None else (*chain.scalars, *staged.scalars)
        self._shared += chain.shared
        if node.capture is not None:
            node.capture.add(node.site, signature, buffers, scalars)
            self._spent += (node,)
            if staged is None:
                output.node = None
                del self.pending[output]
            else:
                del self.staged[output.lane.index]
            return
        if lost is not None:
            # In lockstep the op would leave ahead of its abort, and the replacement could run it.
            driver.lanes[output.lane.index].lockstep = False
        mark, token = driver._last_id, None
        try:
            if driver.closed:
                token = _cancelled(driver, node.site)
            else:
                driver.enqueue(node.site, signature, buffers, scalars)
        finally:
            if driver._last_id != mark:
                token = driver.unsettled[mark + 1]
            if token is not None:
                token._whole, output.token = True, token
                self._spent += (node,)
                if staged is None:
                    output.node = None
                    del self.pending[output]
                else:
                    del self.staged[output.lane.index]
        if token is not None and lost is not None:
            driver.abort(token, lost)

    def _cut_at_gates(self, root: Node, *, assigns: bool) -> None:
        """Keeps an input that waits for the user's ObjectRef from holding up the reading of another.

        A write to that other would wait too, and the user may wait for the write before resolving the ref.
        """
        gated = [op_id for op_id, on_ref in self._driver.outside.items() if on_ref]
        if not gated:
            return
        since = min(gated)
        nodes, lane = chains.beneath((root,)), root.output.lane
        if assigns and lane.last_op >= since and lane.submitted > lane.settled:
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
                elif buffer is not None and not buffer.token._done and buffer.token._id >= since:
                    held[node].add(buffer)
        for node in held:
            for operand in node.operands():
                if held[operand] != held[node] and operand.output.node is operand:
                    self._launch(operand, None)

    # Lifetime

    def abandon(self, buffer: Buffer) -> None:
        """Its last handle is going."""
        if not buffer.readers:
            self._free(buffer)
        elif buffer.node is None and buffer not in self._dropped[worker := buffer.lane.index]:
            view = next(view for owner, view in next(iter(buffer.readers)).sources if owner is buffer)
            nbytes = self._dropped[worker][buffer] = view.capacity * view.itemsize
            self._dropped_bytes[worker] += nbytes

    def collected(self) -> None:
        """Some handles have gone."""
        if self._spent or self.staged or self._dropped_bytes:
            self._tidy()

    def _tidy(self) -> None:
        self._release()
        for worker, staged in [*self.staged.items()]:
            if not any(node.output.handles for node in chains.beneath(staged.node.operands())):
                self.unstage(worker)
        for worker, nbytes in [*self._dropped_bytes.items()]:
            if nbytes > self._allowance and worker not in self.staged:
                readers = self._holding_dropped(worker)
                if nbytes > self._allowance + sum(node.layout.nbytes for node in readers):
                    self._launch_all(readers)
            elif not nbytes:
                del self._dropped_bytes[worker]

    def _holding_dropped(self, worker: int) -> dict[Node, None]:
        return {node: None for buffer in self._dropped[worker] for node in chains.kept_above(buffer)}

    def _release(self) -> None:
        spent = self._spent
        while spent:
            node = spent[0]
            for buffer, _ in node.sources:
                if buffer is not None:
                    buffer.readers.pop(node, None)
                    if not (buffer.readers or buffer.handles):
                        self._free(buffer)
            del spent[0]

    def _free(self, buffer: Buffer) -> None:
        if buffer.node is not None:
            self._spent += (buffer.node,)
            buffer.node, buffer.freed = None, True
            del self.pending[buffer]
        elif not buffer.freed:
            worker = buffer.lane.index
            self._driver.lanes[worker].note(Note.FREE, (buffer.id,))
            buffer.freed = True
            if buffer in self._dropped[worker]:
                self._dropped_bytes[worker] -= self._dropped[worker][buffer]
                del self._dropped[worker][buffer]


def _cancelled(driver: "Driver", site: str) -> Token[None]:
    token: Token[None] = Token(driver, 0, None, site, 0)
    token._done, token._failure = True, Failure.cancelled(0, site, "was cancelled: its executor closed")
    return token
