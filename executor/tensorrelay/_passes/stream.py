"""The instruction stream. An op passes through replay, fusion, the planner and dispatch, under one lock."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from tensorrelay._client.client import Client
from tensorrelay._client.token import Token
from tensorrelay._ir.instruction import Plan
from tensorrelay._ir.placement import mask_of
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.spec import Spec
from tensorrelay._passes import capture
from tensorrelay._passes.buffers import Buffer, Value
from tensorrelay._passes.capture import Capture
from tensorrelay._passes.dispatch import Dispatcher
from tensorrelay._passes.fusion import Fusion
from tensorrelay._passes.replay import Replayer
from tensorrelay._passes.reshard.planner import Planner

_Result = TypeVar("_Result")


class Stream:
    def __init__(
        self, client: Client, memory_limit: int | None, min_shard_bytes: int, tensor_types: tuple[Any, Any]
    ) -> None:
        """`tensor_types` are the public classes of a dense and of a sharded tensor."""
        self.client = client
        self.lock = client.lock
        self.loop = client.loop
        self.table = client.table
        self.pool = client.pool
        self.commands = client.commands
        self.min_shard_bytes = min_shard_bytes
        self.tensor_types = tensor_types
        self.workers = tuple(range(len(client.pool.queues)))
        self.planner = Planner(client)
        self.dispatcher = Dispatcher(client)
        self.replayer = Replayer(
            client, Fusion(client, self.planner, self.dispatcher, memory_limit), self.dispatcher
        )
        self.positions = self.dispatcher.new_buffer(mask_of(self.workers), 0, None)
        """Stands for the buffer of every `Spec.positions`. No instruction names it, and it is never freed."""
        self.positions.handles = 1
        self.garbage = self.replayer.fusion.garbage
        self.captures: dict[object, Capture] = {}
        """Those that are open, under each of their keys."""
        self.warned: set[str] = set()
        """The sites, and the other subjects, about which a warning has been given."""
        self._is_atomic = False
        """Whether the lock's holder is within `atomically`, and so must not let go of it to wait."""
        with client.lock:
            client.collect_garbage, client.catch_up = self.replayer.tend, self.replayer.send
            client.launch_pending = lambda: self.fusion.flush()
            self.planner.on_change.append(self.replayer.forget)

    @property
    def fusion(self) -> Fusion:
        """Under the lock. Asking brings it, the buffers and the queues up to date with the program."""
        self.replayer.send()
        return self.replayer.fusion

    def capture(self) -> Capture | None:
        """The caller's, if it has one open."""
        return capture.current(self.captures) if self.captures else None

    def refuse_in_capture(self, site: str, why: str = "it is no work for a worker. Call it outside") -> None:
        if self.capture() is not None:
            raise capture.refusal(site, why)

    def new_buffer(self, spec: Spec) -> Buffer:
        with self.lock:
            return self.dispatcher.new_buffer(spec.mask, spec.shard_bytes, self.capture())

    def wait_for_capacity(self, workers: Iterable[int]) -> None:
        if self.commands.is_congested:
            with self.lock:
                if not self._is_atomic:
                    self.client.wait_for_capacity(workers)

    def atomically(self, workers: Iterable[int], calls: Callable[[], _Result]) -> _Result:
        """Makes several calls one step in the program's order: no other thread's op comes between them."""
        with self.lock:
            self.wait_for_capacity(workers)
            outer = self._is_atomic
            try:
                self._is_atomic = True
                return calls()
            finally:
                self._is_atomic = outer

    def run(
        self,
        site: str,
        plan: Plan,
        buffers: Sequence[Buffer],
        scalars: Any,
        after: Sequence[Any] = (),
        externals: Any = (),
        weight: int = 0,
    ) -> list[Token[Any]]:
        """Submits a plan that has been checked, after what is pending on its buffers. The lock is held."""
        fusion, tokens = self.fusion, list[Token[Any]]()
        recording = self.capture() if self.captures else None
        if recording is not None:
            recording.follow(site, after)
        for at in plan.writes:
            buffers[at].interval = None
        fusion.prepare_for(plan, buffers)
        self.dispatcher.run(site, plan, buffers, scalars, tokens, recording, after, externals, weight)
        return tokens

    def submit(self, site: str, primitive: Primitive, inputs: Sequence[Value], output: Value) -> None:
        """An op of a pass's own, which needs no check."""
        buffers, specs = zip(*inputs, output, strict=True)
        self.run(site, self.planner.plan(site, primitive, specs, buffers, 1), buffers, ())
