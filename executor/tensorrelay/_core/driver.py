"""Turns checked ops into instructions and tokens, and holds back callers that run too far ahead.

The driver tracks no hazards: a buffer has one owner, which orders its own ops. It tracks only what leaves a
worker (see gates.py).

All state is under one lock. Callers' threads only append; the host's loop thread does the talking.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tensorrelay._core import capture, explain, replicas
from tensorrelay._core.capture import Capture, Captured
from tensorrelay._core.credits import Credits
from tensorrelay._core.crew import Crew
from tensorrelay._core.fusion import Fusion
from tensorrelay._core.gates import Gate, connect, sort_out
from tensorrelay._core.handle import Buffer, Handle
from tensorrelay._core.kernels import LiveRegistry
from tensorrelay._core.lane import LIMIT, Lane
from tensorrelay._core.ledger import Ledger
from tensorrelay._core.operators import Operators
from tensorrelay._core.questions import Questions
from tensorrelay._core.results import Results
from tensorrelay._core.site import op_of
from tensorrelay._core.token import Token, on_event_loop
from tensorrelay._core.transport import Peer, Transport
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure

_Result = TypeVar("_Result")


class Driver(Ledger):
    def __init__(self, transport: Transport, peers: list[Peer], memory_limit: int | None = None) -> None:
        super().__init__()
        self.transport = transport
        self.closed = ""
        """Why it takes no more ops."""
        self.has_blocked_a_loop = False
        self._undivided = False
        """Whether the lock's holder is within `as_one`, and so must not let go of it to wait."""
        self.garbage: deque[Buffer] = deque()
        """One entry for each handle that has ended."""
        self.captures: dict[object, Capture] = {}
        """Those that are open, under each of their keys."""
        self.traced: dict[int, tuple[str, float]] | None = None
        """While a trace is on: the site of each op, and when it was submitted."""
        self.questions = Questions(self)
        self.credits = Credits()
        self.results = Results(self)
        self.fusion = Fusion(self, memory_limit)
        self.kernels = LiveRegistry(self.lock, self._forget_calls)
        self.barriers: deque[Token[Any]] = deque()
        self.wanting_room: list[Token[Any]] = []
        self._room = threading.Condition(self.lock)
        self._last_id = 0
        self._awake = False
        with self.lock:
            self.crew = Crew(self, peers)
            self.lanes = self.crew.lanes

    # Submitting

    def new_buffer(self, worker: int) -> Buffer:
        with self.lock:
            self._last_id += 1
            buffer = Buffer(self, self._last_id, self.lanes[worker])
            buffer.capture = self.capture()
            return buffer

    def capture(self) -> Capture | None:
        """The caller's, if it has one open."""
        return capture.current(self.captures) if self.captures else None

    def refuse_in_capture(self, site: str, why: str = "it is no work for a worker. Call it outside") -> None:
        if self.capture() is not None:
            raise capture.refusal(site, why)

    def submit(
        self,
        site: str,
        worker: int | None,
        signature: bytes,
        handles: Sequence[Handle],
        writes: Sequence[Handle] = (),
        args: Any = None,
        after: Any = (),
        gates: Sequence[Gate] = (),
        weight: int = 1,
        may_wait: bool = True,
        key: Hashable = None,
    ) -> Token[Any]:
        """`handles` match the signature's operands. With no `worker` it runs where the first one lives."""
        with self.lock:
            if worker is None:
                worker = handles[0]._buffer.lane.index
                if worker >= len(self.lanes):
                    self.check(site, worker, handles)
            lane = self.lanes[worker]
            if lane.submitted - lane.settled >= LIMIT and may_wait:
                self.wait_for_room(worker)
                lane = self.lanes[worker]
            if self.garbage:
                self.collect_garbage()
            buffers = []
            usable = not self.closed
            for handle in handles:
                buffer = handle._buffer
                buffers.append(buffer.id)
                if buffer.lane is not lane or handle._ended or buffer.capture or buffer.is_element:
                    usable = False
            lost = None
            if not usable:
                lost = self.check(site, worker, handles)
                for handle in writes:
                    handle._refuse_if_element(op_of(site))
            if self.captures and (recording := self.capture()) is not None:
                recording.follow(site, after)
                self.fusion.before(handles, writes)
                captured = recording.add(site, signature, [handle._buffer for handle in handles], args)
                replicas.written(site, writes)
                return captured
            follows: Sequence[int] = ()
            signals: Sequence[Gate] = ()
            if type(after) is not tuple or after:
                follows, signals = sort_out(self.dependencies(site, after), lane)
            if self.fusion.pending or self.fusion.staged:
                self.fusion.before(handles, writes)

            try:
                form, line = lane.names[signature], lane.names[site]
            except KeyError:
                form, line = lane.name(signature, site)

            instruction = (form, tuple(buffers), args, follows, len(gates) + len(signals), line)
            mark = self._last_id
            try:
                token = self.append(lane, lane.pack(instruction), site, weight)
                if lost is not None:
                    self.abort(token, lost)
                for handle in writes:
                    handle._buffer.token = token
                    if handle._buffer.replicas:
                        replicas.written(site, (handle,))
                if gates or signals:
                    connect(self, token, gates, signals)
            except BaseException:
                self.withdraw(mark)
                raise
            if key is not None and lost is None:
                lane.remember(key, instruction)
            if gates or signals:  # Its caller may have more to connect.
                self.wake()
            else:
                self._depart(lane)
            return token

    def repeat(self, output: Buffer, key: Hashable, site: str) -> Token[Any] | None:
        """Submits again the call that `submit` was given this key for, if that is still all it takes.

        A loop over the same tensors then costs no checking and no packing. The key stands for the whole
        of a call with no `after=` and one output. Whatever could spoil one clears the lane's record.
        """
        with self.lock:
            lane = output.lane
            instruction = lane.repeatable.get(key)
            if (
                not instruction
                or output.driver is not self
                or self.garbage
                or self.captures
                or output.readers
                or output.replicas
                or self.fusion.staged
                or lane.submitted - lane.settled >= LIMIT
            ):
                return None
            if type(instruction) is not bytes and not (instruction := lane.abbreviate(key)):
                return None
            token = output.token = self.append(lane, instruction, site, 1)
            self._depart(lane)
            return token

    def enqueue(self, site: str, signature: bytes, buffers: Sequence[Buffer], scalars: Any) -> None:
        """Appends a fused chain, which was checked op by op, to the lane of its last buffer."""
        lane = self.lanes[buffers[-1].lane.index]
        try:
            form, line = lane.names[signature], lane.names[site]
        except KeyError:
            form, line = lane.name(signature, site)
        ids = [buffer.id for buffer in buffers]
        self.append(lane, lane.pack((form, ids, scalars, (), 0, line)), site, 1)
        self._depart(lane)

    def _forget_calls(self) -> None:
        for lane in self.lanes:
            lane.repeatable.clear()

    def append(self, lane: Lane, instruction: bytes, site: str, weight: int) -> Token[Any]:
        op_id = self._last_id + 1
        token: Token[Any] = Token(self, op_id, lane, site, weight)
        # No call in these four lines, so that Ctrl-C cannot leave a token without its instruction.
        self._last_id = lane.last_op = op_id
        self.unsettled[op_id] = token
        lane.submitted += weight
        lane.queue += op_id, instruction
        if self.traced is not None:
            self.traced[op_id] = site, time.monotonic()
        if lane.submitted >= lane.seal_at:
            lane.seal()
        return token

    def _depart(self, lane: Lane) -> None:
        """Sends the op just appended. Waking the loop thread for that adds a tenth to a round trip."""
        if lane.lockstep and lane.peer is not None and lane.submitted == lane.settled + 1:
            lane.lockstep = False
            try:
                self.crew.send_due(lane)
            except BaseException:
                self.wake()
                raise
        elif not self._awake:
            self.wake()

    @contextmanager
    def turn(self, site: str, *handles: Handle) -> Iterator[None]:
        """For an op of several steps, under the lock: waits for room on each handle's worker first.

        The caller takes the lock itself, as Ctrl-C could leave this generator suspended with it.
        """
        self.wait_for_room(*(handle.worker for handle in handles if handle._buffer.driver is self))
        for handle in handles:
            self.check(site, handle.worker, (handle,))
        mark = self._last_id
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit):
            self.withdraw(mark)
            raise

    def as_one(self, workers: Sequence[int], calls: Callable[[], _Result]) -> _Result:
        """Makes several calls one step in the program's order: no other thread's op comes between them."""
        with self.lock:
            self.wait_for_room(*workers)
            outer, mark = self._undivided, self._last_id
            try:
                self._undivided = True
                return calls()
            finally:
                self._undivided = outer
                if not outer and len(workers) != 1:
                    kin: dict[str, int] = {}
                    for token in filter(None, map(self.unsettled.get, range(mark + 1, self._last_id + 1))):
                        token._kin = kin

    def withdraw(self, mark: int) -> None:
        """Cancels the ops after `mark`: Ctrl-C came while their gates were being connected."""
        for op_id in range(mark + 1, self._last_id + 1):
            if (token := self.unsettled.get(op_id)) and not token._whole:
                self.abort(token, Failure.cancelled(op_id, token._site, "was interrupted"))

    def token(self, site: str) -> Token[Any]:
        """A token that belongs to no worker, for the caller to settle."""
        self.check(site, 0, ())
        self._last_id += 1
        token: Token[Any] = Token(self, self._last_id, None, site, 0)
        self.unsettled[token._id] = token
        self.wake()
        return token

    def barrier(self, site: str) -> Token[None]:
        """A token that ends when all earlier work has."""
        self.fusion.flush()
        self.barriers.append(token := self.token(site))
        return token

    def check(self, site: str, worker: int, handles: Sequence[Handle]) -> Failure | None:
        """Raises for a handle that an op on this worker may not use. Gives the loss of any that is lost."""
        op = op_of(site)
        if self.closed:
            raise UsageError(f"{op}: {self.closed}. Make a new Executor")
        for handle in handles:
            handle._require_alive(op)
            if handle._buffer.driver is not self:
                raise UsageError(
                    f"{op}: {handle!r} belongs to another executor. Read it there and upload it here"
                )
            if (made_in := handle._buffer.capture) is not None and self.capture() is None:
                raise UsageError(f"{op}: {handle!r} has no values until the {made_in.site} is replayed")
            if handle.worker != worker:
                raise UsageError(
                    f"{op}: runs on worker {worker}, but got {handle!r}. Copy a tensor with .to({worker})"
                )
        return next((handle._buffer.lane.lost for handle in handles if handle._buffer.lane.lost), None)

    def dependencies(self, site: str, after: Any) -> list[Any]:
        """The tokens and ObjectRefs in an `after=` argument."""
        if hasattr(after, "completed"):  # A streaming task's generator, which would block to be listed.
            after = after.completed()
        lone = isinstance(after, Token | Handle | Operators | str) or not hasattr(after, "__iter__")
        items = [item for item in ([after] if lone else after) if item is not None]
        for item in items:
            if isinstance(item, Token):
                if item._driver is not self:
                    raise UsageError(f"{op_of(site)}: {item!r} belongs to another executor. Pass its .ref")
                if isinstance(item, Captured) and self.capture() is None:
                    item.result()
            elif not self.transport.is_ref(item):
                hint = ". Did you mean its .token?" if isinstance(item, Handle | Operators) else ""
                raise UsageError(f"{op_of(site)}: can wait for tokens and ObjectRefs, got {item!r:.80}{hint}")
        return items

    def collect_garbage(self) -> None:
        while self.garbage:
            buffer = self.garbage[0]
            if buffer.handles == 1 and not (buffer.readers and buffer.node):
                self.fusion.abandon(buffer)
            buffer.handles -= 1
            del self.garbage[0]
        self.fusion.collected()

    def explain(self, token: Token[Any], patience: float) -> str:
        return explain.explain(token, patience)

    # Backpressure

    def has_room(self, lane: Lane) -> bool:
        # While nothing waits on the user, every op in flight ends by itself, and so all of them count.
        return lane.submitted - max(lane.settled, lane.admitted if self.outside else 0) < LIMIT

    def wait_for_room(self, *workers: int) -> None:
        with self.lock:
            if self._undivided:
                return
            for worker in workers:
                if not self.has_room(self.lanes[worker]):
                    break
            else:
                return
            while not (self.closed or all(self.has_room(self.lanes[w]) for w in workers) or on_event_loop()):
                self._room.wait()

    def close(self, why: str, failure: Callable[[Token[Any]], Failure]) -> None:
        with self.lock:
            if not self.closed:
                self.closed = why
                for token in list(self.unsettled.values()):
                    self.settle(token, failure(token))
                for lane in self.lanes:
                    lane.discard()
                    self.questions.give_up(lane)
                self._room.notify_all()

    # The loop thread

    def wake(self) -> None:
        if not self._awake and not self.closed:
            try:
                self._awake = True
                self.transport.host.post(self._pump)
            except BaseException:  # Ctrl-C, which must not leave the flag up with nothing posted.
                self._awake = False
                raise

    def locked(self, callback: Callable[..., None]) -> Callable[..., None]:
        """Wraps a callback for the host's loop."""

        def run(*args: Any) -> None:
            with self.lock:
                if not self.closed:
                    self._awake = True
                    callback(*args)
                    self._pump()

        return run

    def _pump(self) -> None:
        with self.lock:
            self._awake = False
            if self.closed:
                return
            self.announce()
            self.collect_garbage()
            if self.wanting_room and all(map(self.has_room, self.lanes)):
                while self.wanting_room:
                    self.settle(self.wanting_room.pop(0), None)
            while self.barriers and (
                self.barriers[0]._done or next(iter(self.unsettled)) == self.barriers[0]._id
            ):
                barrier = self.barriers.popleft()
                self.settle(barrier, self.unseen.before(barrier._id))
            self._room.notify_all()
            self.crew.flush()
