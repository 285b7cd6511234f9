"""The driver's transport over Ray actors."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorrelay._cluster import connection
from tensorrelay._cluster.placement import WORKER_BYTES, Node, Placement, reseat
from tensorrelay._core.lifetime import Request
from tensorrelay._core.records import WorkerInfo
from tensorrelay._core.transport import Peer, Unreachable, loss
from tensorrelay_workers.actors.cache import cache_actor
from tensorrelay_workers.actors.host import RayHost
from tensorrelay_workers.actors.relay import MAX_PENDING, RemoteRelay
from tensorrelay_workers.actors.worker import RemoteWorker, Settings
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Then
from tensorrelay_workers.protocol.messages import Message
from tensorrelay_workers.protocol.payload import Payload, Stored
from tensorrelay_workers.protocol.pickling import pickled

logger = logging.getLogger("tensorrelay")

START_SECONDS = 30
"""How long the next worker may take to come up, after the one before it."""
OPEN_SECONDS = 120
CLOSE_SECONDS = 3


class RayTransport:
    def __init__(self, request: Request, placement: Placement) -> None:
        """Takes over one use of the connection, which `close` releases."""
        self.broken: Callable[[str], None] = logger.error
        """Hears that the transport can do nothing more."""
        self._request = request
        self._placement = placement
        self._session = connection.session()
        self._cache = cache_actor(request.cache_dir)
        self._relay: Any = None
        self._actors: dict[Any, Any] = {}
        """Every worker that may be alive, with the call that ends when it does."""
        self._closed = threading.Event()
        self.host = RayHost({"transfer": 2, "start": min(len(placement.seats), 16)}, self._crashed)
        self.host.later(1, self._check_session)

    def start(self, seats: Sequence[tuple[int, int]]) -> list[Peer]:
        """Blocks until a worker is up for each index and origin."""
        actors = [self._spawn(index) for index, _ in seats]
        try:
            peers = [self._locate(actor, index) for actor, (index, _) in zip(actors, seats, strict=True)]
            calls = [
                peer.actor.open.remote(
                    index, loss(origin, peer.name, "it died while its data was in transit")
                )
                for peer, (index, origin) in zip(peers, seats, strict=True)
            ]
            for peer, call in zip(peers, calls, strict=True):
                if (reason := self._await(call, OPEN_SECONDS)) is not None:
                    raise UsageError(f"Executor: {peer.name} cannot use its device: {reason}")
        except BaseException as error:
            for actor in actors:
                self._kill(actor)
            if isinstance(error, RayError):
                raise UsageError(f"Executor: a worker did not start: {error}") from error
            raise
        return peers

    def replace(self, index: int, origin: int, then: Then) -> None:
        def work() -> Peer:
            self._require_connection()
            self._placement.seats[index] = reseat(Node.alive(ray.nodes()), self._placement, index)
            return self.start([(index, origin)])[0]

        self.host.background("start", work, then)

    def exchange(self, peer: Peer, message: Message, then: Then) -> None:
        def answered(reply: Any, error: BaseException | None) -> None:
            if error is not None:
                error = (Unreachable if isinstance(error, ActorUnavailableError) else RuntimeError)(
                    _cause(error)
                )
            then(reply, error)

        self._call(answered, peer.actor.exchange, message)

    def watch(self, peer: Peer, died: Callable[[str], None]) -> None:
        def ended(last_words: Any, error: BaseException | None) -> None:
            if isinstance(error, ActorUnavailableError):
                self.host.later(0.2, partial(self.watch, peer, died))
            else:
                died(last_words if error is None else _cause(error))

        if peer.actor in self._actors:
            self._actors[peer.actor] = self._call(ended, peer.actor.watch)

    def kill(self, peer: Peer) -> None:
        self._kill(peer.actor)

    def is_ref(self, value: Any) -> bool:
        return isinstance(value, ray.ObjectRef)

    def get(self, ref: Any) -> Any:
        self._require_connection()
        return pickled(ray.get(ref)).open()

    def ref_to(self, value: Any) -> Any:
        self._require_connection()
        connection.pin()
        return ray.put(value)

    def promise(self, number: int) -> Any:
        self._require_connection()
        connection.pin()
        if self._relay is None:
            # Beside the driver, so that it is lost only with the driver's own node.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            self._relay = RemoteRelay.options(
                num_cpus=0, max_concurrency=MAX_PENDING, scheduling_strategy=here
            ).remote()
        return self._relay.promise.remote(number)

    def hold(self, number: int, stored: Stored, then: Then) -> None:
        self._call(then, self._relay.hold, number, stored)

    def keep(self, number: int, answer: Payload | Failure | None) -> None:
        def kept(_: Any, error: BaseException | None) -> None:
            if isinstance(error, RayActorError) and self._relay is relay:
                self._relay = None

        if (relay := self._relay) is not None:
            self._call(kept, relay.keep, number, answer)

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        try:
            watches = [watch for watch in self._actors.values() if watch is not None]
            for actor in list(self._actors):
                self._kill(actor)
            if watches and self._connected:
                # So that the next executor finds their GPUs and memory free.
                ray.wait(watches, num_returns=len(watches), timeout=CLOSE_SECONDS)
            self.host.stop(CLOSE_SECONDS)
        finally:
            # Ray ends an actor that nobody holds once its calls are done, so pending refs still resolve.
            self._cache = self._relay = None
            connection.release()

    @property
    def _connected(self) -> bool:
        return bool(connection.session() == self._session)

    def _require_connection(self) -> None:
        # Any Ray call would otherwise start a new Ray, and not a quiet one.
        if not self._connected:
            raise UsageError(
                "this executor's Ray has shut down. Ask for token.ref before the executor closes"
            )

    def _check_session(self) -> None:
        if self._connected:
            self.host.later(1, self._check_session)
        else:
            self.broken("ray.shutdown() was called while the executor was open")

    def _crashed(self, error: BaseException) -> None:
        logger.error("the executor's loop failed", exc_info=error)
        self.broken(f"the executor failed with {error!r}")

    def _call(self, then: Then, method: Any, *args: Any) -> Any:
        try:
            if not ray.is_initialized():
                raise ConnectionError("ray.shutdown() was called while the executor was open")
            ref = method.remote(*args)
        except Exception as error:
            self.host.post(partial(then, None, error))
            return None
        self.host.fetch(ref, then)
        return ref

    def _spawn(self, index: int) -> Any:
        placement, request = self._placement, self._request
        seat = placement.seats[index]
        actor = RemoteWorker.options(
            num_cpus=0,
            num_gpus=placement.gpu_share,
            memory=WORKER_BYTES,
            max_concurrency=16,
            max_restarts=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(
                seat.node, soft=True, _spill_on_unavailable=True
            ),
        ).remote(
            Settings(placement.device, seat.threads, request.memory_limit, request.cache_dir), self._cache
        )
        self._actors[actor] = None
        return actor

    def _locate(self, actor: Any, index: int) -> Peer:
        try:
            node, address, pid = self._await(
                actor.locate.remote(), START_SECONDS + len(self._placement.seats)
            )
        except GetTimeoutError:
            free, share = ray.available_resources(), self._placement.gpu_share
            raise UsageError(
                f"Executor: the cluster did not place worker {index} in {START_SECONDS} s. It needs "
                f"{share:g} GPUs and {WORKER_BYTES >> 20} MiB; free are {free.get('GPU', 0):g} GPUs and "
                f"{int(free.get('memory', 0)) >> 20:,} MiB. Ask for fewer, or close what holds the rest"
            ) from None
        info = WorkerInfo(index, self._placement.device, node, pid)
        return Peer(actor, info, f"worker {index} (pid {pid} on node {node} at {address})")

    def _await(self, ref: Any, seconds: float) -> Any:
        """`ray.get`, given up as soon as the executor closes."""
        future, deadline = ref.future(), time.monotonic() + seconds
        while not self._closed.is_set() and time.monotonic() < deadline:
            try:
                return future.result(0.1)
            except TimeoutError:
                continue
        self._require_connection()
        raise GetTimeoutError(f"no answer in {seconds} s")

    def _kill(self, actor: Any) -> None:
        self._actors.pop(actor, None)
        if self._connected:
            ray.kill(actor)


def _cause(error: BaseException) -> str:
    """Ray's account of a death, less the lines that only identify the actor."""
    return " ".join(line for line in str(error).splitlines() if not line.startswith("\t"))
