"""The driver's transport over Ray actors."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from tensorrelay._client.records import WorkerInfo
from tensorrelay._client.request import Request
from tensorrelay._client.transport import Peer, loss
from tensorrelay._cluster import connection, installation
from tensorrelay._cluster.channels import DriverChannels
from tensorrelay._cluster.promises import Promises
from tensorrelay._cluster.reservation import Reservation
from tensorrelay._cluster.session import Session
from tensorrelay_workers.actors.cache import cache_actor
from tensorrelay_workers.actors.channels import ChannelSettings
from tensorrelay_workers.actors.host import RayHost
from tensorrelay_workers.actors.worker import RemoteWorker, Settings
from tensorrelay_workers.cache.shared import holder_name
from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Then, Unreachable
from tensorrelay_workers.protocol.payload import Payload, Stored
from tensorrelay_workers.protocol.pickling import pickled

logger = logging.getLogger("tensorrelay")

OPEN_SECONDS = 120
"""How long a worker's process may take to come up, and then its device to open."""
CLOSE_SECONDS = 3


class _DriverHost(RayHost):
    def __init__(self, session: Session, *args: Any) -> None:
        super().__init__(*args)
        self._session = session

    def put(self, value: Any) -> Any:
        with self._session:
            return super().put(value)

    def stop(self, patience: float) -> None:
        # A late callback would sit in the inbox for good, and keep alive the actors that it names.
        self.post = lambda callback: None  # type: ignore[method-assign]
        super().stop(patience)


class RayTransport:
    def __init__(self, request: Request, reservation: Reservation, session: Session, user: object) -> None:
        """Takes over the reservation and `user`'s hold on the connection, which `close` releases."""
        self.broken: Callable[[str], None] = logger.error
        """Hears that the transport can do nothing more."""
        self.name = secrets.token_hex(4)
        """The executor's, in `tensorrelay status` and in metrics."""
        self.closing: Callable[[], None] = lambda: None
        """Called first on closing, while Ray still works."""
        self._request = request
        self._reservation = reservation
        self._session = session
        self._user = user
        self._cache = cache_actor()
        self._node = ray.get_runtime_context().get_node_id()
        self._cache_settings = request.cache._replace(driver_node=self._node)
        self._promises = Promises(self._call)
        self._actors: dict[Any, Any] = {}
        """Every worker that may be alive, with the call that ends when it does."""
        self._holders: dict[Any, str] = {}
        """The name under which each of those takes leases from the cache actor."""
        self._closed = False
        pools = {"sockets": 1, "transfer": 2, "start": min(len(reservation.seats), 16)}
        self.host = _DriverHost(session, pools, self._crashed)
        self._channels = DriverChannels(self.host, self.call)
        self.reactor, self.links = self._channels.reactor, self._channels.links
        session.stoppers.add(self.stop)

    def start(self, seats: Sequence[tuple[int, int]]) -> list[Peer]:
        """Blocks until a worker is up for each index and incarnation."""
        actors: list[Any] = []
        try:
            threads = self._reservation.threads()
            with self._session:
                actors.extend(self._spawn(index, threads[index]) for index, _ in seats)
            peers = [self._locate(actor, index) for actor, (index, _) in zip(actors, seats, strict=True)]
            with self._session:
                calls = [
                    peer.actor.open.remote(
                        index,
                        loss(incarnation, peer.name, "it died while its data was in transit"),
                        self.name,
                        self._channels.secret,
                    )
                    for peer, (index, incarnation) in zip(peers, seats, strict=True)
                ]
            for at, (peer, call) in enumerate(zip(peers, calls, strict=True)):
                if isinstance(answer := self._await(call, peer.info.index), str):
                    raise UsageError(f"Executor: {peer.name} cannot use its device: {answer}")
                door, numerics, capacity = answer
                address = Address(peer.actor, seats[at][1], door)
                peers[at] = peer._replace(address=address, numerics=numerics, capacity=capacity)
        except BaseException as error:
            for actor in actors:
                self._kill(actor)
            if isinstance(error, RayError):
                raise UsageError(f"Executor: a worker did not start: {error}") from error
            raise
        return peers

    def replace(self, index: int, incarnation: int, then: Then) -> None:
        def work() -> Peer:
            while True:
                self._reservation.reseat(index)
                try:
                    return self.start([(index, incarnation)])[0]
                except UsageError:
                    # A worker's death may be known before its node's is.
                    if self._closed or self._reservation.is_alive(self._reservation.seats[index].node):
                        raise

        self.host.background("start", work, then)

    def call(self, actor: Any, method: str, args: tuple[Any, ...], then: Then) -> None:
        def answered(reply: Any, error: BaseException | None) -> None:
            if error is not None:
                error = (Unreachable if isinstance(error, ActorUnavailableError) else RuntimeError)(
                    _cause(error)
                )
            then(reply, error)

        self._call(answered, getattr(actor, method), *args)

    def connect(self, peer: Peer, then: Then) -> None:
        self._channels.connect(peer.address, then, is_local=peer.info.node == self._node)

    def watch(self, peer: Peer, died: Callable[[str], None]) -> None:
        def ended(last_words: Any, error: BaseException | None) -> None:
            if isinstance(error, ActorUnavailableError):
                self.host.later(0.2, partial(self.watch, peer, died))
            else:
                died(last_words if error is None else _cause(error))

        if peer.actor in self._actors:
            self._actors[peer.actor] = self._call(ended, peer.actor.watch)

    def kill(self, peer: Peer) -> None:
        self._release_leases([peer.actor], died=True)
        self._kill(peer.actor)

    def is_ref(self, value: Any) -> bool:
        return isinstance(value, ray.ObjectRef)

    def get(self, ref: Any) -> Any:
        with self._session:
            return pickled(ray.get(ref)).open()

    def ref_to(self, value: Any) -> Any:
        with self._session:
            connection.pin()
            return ray.put(value)

    def promise(self, number: int) -> Any:
        with self._session:
            connection.pin()
            return self._promises.make(number)

    def hold(self, number: int, stored: Stored, then: Then) -> None:
        self._promises.hold(number, stored, then)

    def keep(self, number: int, answer: Payload | Failure | None) -> None:
        with contextlib.suppress(UsageError), self._session:
            self._promises.keep(number, answer)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._request.withdrawn.set()
        try:
            self.closing()
            watches = [watch for watch in list(self._actors.values()) if watch is not None]
            for actor in list(self._actors):
                self._kill(actor)
            watches += self._release_leases(list(self._holders), died=False)
            with contextlib.suppress(UsageError), self._session:
                self._promises.retire()
                # So that the next executor finds their GPUs and memory free.
                ray.wait(watches, num_returns=len(watches), timeout=CLOSE_SECONDS, fetch_local=False)
        finally:
            self._reservation.release()
            self.host.stop(CLOSE_SECONDS)
            self._channels.close()
            self._cache = None
            self._session.stoppers.discard(self.stop)
            connection.release(self._session, self._user)

    def stop(self, why: str = "ray.shutdown() was called while the executor was open") -> None:
        """Closes it under an executor that is open."""
        self.broken(why)
        self.close()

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

    def _spawn(self, index: int, threads: int) -> Any:
        seat = self._reservation.seats[index]
        channels = ChannelSettings(connection.is_embedded(), self._request.ports)
        settings = Settings(
            seat.need.device,
            threads,
            self._request.memory_limit,
            self._request.spill_dir,
            self._cache_settings,
            channels,
        )
        options = {"max_concurrency": 16, "max_restarts": 0, "enable_task_events": False}
        actor = RemoteWorker.options(**options, **seat.options()).remote(settings, self._cache)
        self._actors[actor] = None
        return actor

    def _locate(self, actor: Any, index: int) -> Peer:
        seat = self._reservation.seats[index]
        try:
            found = self._survey(actor.__ray_call__, index, installation.surveyor())
        except RayError:
            # An actor of a class that its node lacks cannot say so, but a task in its place can.
            self._kill(actor)
            as_task: Any = ray.remote(max_retries=0, max_calls=1, **seat.options())
            self._survey(as_task(installation.surveyor()), index)
            raise
        info = WorkerInfo(index, seat.need.device, found["node"], found["pid"])
        self._holders[actor] = holder_name(info.node, info.pid)
        return Peer(actor, info, f"worker {index} (pid {info.pid} on node {info.node} at {found['address']})")

    def _survey(self, method: Any, index: int, *args: Any) -> installation.Survey:
        with self._session:
            call = method.remote(*args)
        found: installation.Survey = self._await(call, index)
        with self._session:
            if problem := installation.mismatch(found):
                raise UsageError(f"Executor: worker {index} cannot start: {problem}")
        return found

    def _await(self, ref: Any, index: int) -> Any:
        """`ray.get` for a worker that is starting, given up as soon as the executor or its node ends."""
        # Ray starts workers at a low priority, so on a busy node they are slow.
        node, seconds = self._reservation.seats[index].node, OPEN_SECONDS + len(self._reservation.seats)
        with self._session:
            future = ref.future()
        for tenth in range(1, seconds * 10):
            self._request.require_wanted()
            with contextlib.suppress(TimeoutError):
                return future.result(0.1)
            if tenth % 10 == 0 and not self._reservation.is_alive(node):
                raise UsageError(f"Executor: node {node} died while worker {index} started. Try again")
        raise UsageError(
            f"Executor: worker {index} has not come up on node {node} in {seconds} s. Ray's logs may say why"
        )

    def _release_leases(self, actors: list[Any], *, died: bool) -> list[Any]:
        """Gives the call, if one was made. Without it the leases lapse, which costs only time."""
        if holders := [name for actor in actors if (name := self._holders.pop(actor, None))]:
            with contextlib.suppress(UsageError, RayError), self._session:
                return [self._cache.release.remote(holders, died)]
        return []

    def _kill(self, actor: Any) -> None:
        self._actors.pop(actor, None)
        with contextlib.suppress(UsageError), self._session:
            ray.kill(actor)


def _cause(error: BaseException) -> str:
    """Ray's account of a death, less the lines that only identify the actor."""
    return " ".join(line for line in str(error).splitlines() if not line.startswith("\t"))
