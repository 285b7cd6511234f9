"""An executor's placement group, which holds a bundle for each worker, or for each GPU that workers share.

Ray cannot weigh cores that nobody reserves, so the bundles are first tied to the nodes that `place` chose. If
others hold those, or the cluster has to grow, Ray chooses. It moves such bundles off a dead node by itself;
a tied one is made again in a group of its own.
"""

import contextlib
import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tensorrelay._client.request import QUANTA, Request
from tensorrelay._cluster import placement
from tensorrelay._cluster.placement import Bundle, Floor, Need, Node, misfit, place, shortage
from tensorrelay._cluster.session import Session
from tensorrelay_workers.actors.reaper import appoint_reaper
from tensorrelay_workers.protocol.errors import UsageError

logger = logging.getLogger("tensorrelay")

FREEING_SECONDS = 5
"""How long to wait for what others hold, unless told. It may be an executor's that has just closed."""
CHOICE_SECONDS = 2
"""How long to insist on the chosen nodes. Ray counts a group that was just removed for most of a second."""
RESEAT_SECONDS = 30
"""The least that a worker whose node is gone waits for another place."""
ANSWER_SECONDS = 60
"""How long past its time a group is waited for that Ray has neither placed nor refused."""

_NODE = "ray.io/node-id"
_REFUSED = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")


class Seat(NamedTuple):
    """A bundle that Ray has placed. The workers of one GPU have the same seat."""

    need: Need
    """Of each of its workers."""
    node: str
    group: Any
    bundle: int
    tied: bool
    whole_gpu: bool
    moving: threading.Lock
    """Held by the worker that finds all of them another node."""

    def options(self) -> dict[str, Any]:
        """For an actor or a task that takes it. What that starts in turn stays out of the group."""
        # Only the bundle holds the memory, and only some bundles do.
        custom = {name: amount for name, amount in self.need.bundle.items() if name != "memory"}
        return {
            "num_cpus": 0,
            "num_gpus": custom.pop("GPU", 0),
            "resources": custom,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundle, False),
        }


class Reservation:
    def __init__(self, request: Request, session: Session) -> None:
        self.seats: list[Seat] = []
        self._request = request
        self._wanted = request.wanted
        self._session = session
        self._prefix = f"tensorrelay-{uuid.uuid4().hex}-"
        self._groups: set[Any] = set()
        self._made = 0
        self._reaper: Any = None
        self._lock = threading.Lock()
        self._moving = threading.Lock()

    def reserve(self) -> None:
        """Blocks until every worker has a seat."""
        nodes = self.nodes()
        needs, chosen = place(nodes, self._wanted)
        timeout = self._wanted.start_timeout
        seconds = FREEING_SECONDS if timeout is None else timeout
        seats = None
        if chosen is not None:
            tied = placement.on_chosen_nodes(nodes, self._wanted, needs, chosen)
            seats = self._attempt(tied, min(seconds, CHOICE_SECONDS)) or self._on_free_gpus(needs)
        seats = seats or self._group([Bundle(need, [index]) for index, need in enumerate(needs)], seconds)
        self.seats = [seats[index] for index in range(len(needs))]

    def reseat(self, index: int) -> None:
        """Blocks until the worker's seat is on a living node."""
        seat = self.seats[index]
        deadline = time.monotonic() + max(self._wanted.start_timeout or 0, RESEAT_SECONDS)
        with seat.moving:
            if self.seats[index] is not seat or self.is_alive(seat.node):
                return
            # Another worker of this GPU may have used up the time.
            bundle, seconds = self._bundle_of(seat), max(round(deadline - time.monotonic()), 0)
            if not seat.tied:
                (node,) = self._await(seat.group, {seat.bundle: bundle}, seconds)
                self._seat(dict.fromkeys(bundle.workers, seat._replace(node=node)))
                return
            # The workers of one node move together, and each must see where the others are going.
            with self._moving:
                self._seat(moved := self._moved_at_once(bundle) or self._on_a_spare_share(index))
            if not moved:
                self._seat(self._group([bundle], seconds))
        if all(each.group != seat.group for each in self.seats):
            self._remove(seat.group)

    def nodes(self) -> list[Node]:
        with self._session:
            return Node.alive(ray.nodes())

    def is_alive(self, node: str) -> bool:
        return any(each.id == node for each in self.nodes())

    def threads(self) -> list[int]:
        """For each worker, its share of its node's cores."""
        cores = {node.id: node.count("CPU") for node in self.nodes()}
        crowds = Counter(seat.node for seat in self.seats)
        return [max(cores.get(seat.node, 0) // crowds[seat.node], 1) for seat in self.seats]

    def release(self) -> None:
        """The request has been withdrawn, so no group is made after this."""
        with self._lock:
            groups, reaper, self._reaper = list(self._groups), self._reaper, None
        for group in groups:
            self._remove(group)
        if reaper is not None:
            with contextlib.suppress(UsageError, RayError), self._session:
                ray.kill(reaper)

    def _seat(self, seats: Mapping[int, Seat]) -> None:
        for index, seat in seats.items():
            self.seats[index] = seat

    def _bundle_of(self, seat: Seat) -> Bundle:
        workers = [index for index, each in enumerate(self.seats) if each is seat]
        return Bundle(seat.need, workers, seat.whole_gpu)

    def _on_free_gpus(self, needs: Sequence[Need]) -> dict[int, Seat]:
        """Ray says only how much is free in all, and some of that may not suit, or be parts of GPUs."""
        for bundles in placement.on_free_gpus(self._wanted, needs, int(self._free().get("GPU", 0))):
            if seats := self._attempt(bundles, 0):
                return seats
        return {}

    def _moved_at_once(self, bundle: Bundle) -> dict[int, Seat]:
        seats = {id(seat): seat for seat in self.seats}.values()
        floor = Floor(self.nodes(), self._wanted, [(self._bundle_of(s).total(), s.node) for s in seats])
        chosen = floor.take(bundle.total(), 1)
        return self._attempt([bundle._replace(node=chosen[0])], 0) if chosen else {}

    def _on_a_spare_share(self, index: int) -> dict[int, Seat]:
        """A GPU with fewer workers than the others has room for one more that needs nothing else."""
        if self.seats[index].whole_gpu and not self._wanted.resources:
            living = {node.id for node in self.nodes()}
            for seat in self.seats:
                sharing = len(self._bundle_of(seat).workers) + 1
                if seat.whole_gpu and seat.node in living and sharing * seat.need.bundle["GPU"] <= 1:
                    return {index: seat}
        return {}

    def _attempt(self, bundles: Sequence[Bundle], seconds: float) -> dict[int, Seat]:
        # What else could stop it would stop the last group that is tried too, and is raised there.
        with contextlib.suppress(UsageError):
            return self._group(bundles, seconds)
        return {}

    def _group(self, bundles: Sequence[Bundle], seconds: float) -> dict[int, Seat]:
        """The seat of each of their workers. Either all of the bundles are tied or none is."""
        if tied := bundles[0].node is not None:
            group = self._create([(each.total().bundle, each.node) for each in bundles])
        else:
            floor, kinds = (
                Floor(self.nodes(), self._wanted),
                {each.need.device: each.need for each in bundles},
            )
            allowed = {device: _other_than(floor.barred(need)) for device, need in kinds.items()}
            group = self._create([(b.total().as_demand().bundle, allowed[b.need.device]) for b in bundles])
        try:
            nodes = self._await(group, dict(enumerate(bundles)), seconds)
        except BaseException:
            self._remove(group)
            raise
        seats: dict[int, Seat] = {}
        for at, (bundle, node) in enumerate(zip(bundles, nodes, strict=True)):
            seat = Seat(bundle.need, node, group, at, tied, bundle.whole_gpu, threading.Lock())
            seats |= dict.fromkeys(bundle.workers, seat)
        return seats

    def _create(self, bundles: Sequence[tuple[Mapping[str, float], str | None]]) -> Any:
        """Each bundle is its resources, and a selector of node ids."""
        with self._lock, self._session:
            self._request.require_wanted()
            self._reaper = self._reaper or appoint_reaper(self._prefix)
            self._made += 1
            try:
                group = ray.util.placement_group(
                    [dict(resources) for resources, _ in bundles],
                    strategy="PACK" if self._wanted.placement == "pack" else "SPREAD",
                    name=f"{self._prefix}{self._made}",
                    bundle_label_selector=[{_NODE: nodes} if nodes else {} for _, nodes in bundles],
                )
            except ValueError as error:
                raise UsageError(f"Executor: Ray refuses these resources: {error}") from error
            self._groups.add(group)
            return group

    def _await(self, group: Any, bundles: dict[int, Bundle], seconds: float) -> list[str]:
        """The living nodes of these bundles."""
        needs = [bundle.need for bundle in bundles.values() for _ in bundle.workers]
        may_grow = self._wanted.start_timeout and all(bundle.node is None for bundle in bundles.values())
        began, pause, told = time.monotonic(), 0.002, False
        with contextlib.closing(self._asking_for_nodes(needs)) as asking:
            while True:
                self._request.require_wanted()
                with self._session:
                    row = ray.util.placement_group_table(group)
                if row.get("state") == "REMOVED":
                    raise UsageError(
                        "Executor: somebody has removed its placement group. Make a new Executor"
                    )
                if row.get("state") == "CREATED":
                    nodes = [row["bundles_to_node_id"][bundle] for bundle in bundles]
                    if set(nodes) <= {node.id for node in self.nodes()}:
                        return nodes
                waited = time.monotonic() - began
                refused = bool(row) and row["stats"]["scheduling_state"] in _REFUSED
                if waited >= seconds + (0 if refused else ANSWER_SECONDS):
                    raise UsageError(f"Executor: {self._refusal(needs, seconds)}")
                if refused and may_grow:
                    next(asking)
                if waited > FREEING_SECONDS and not told:
                    told, lack = True, shortage(needs, self._free())
                    logger.warning("Waiting up to %g s for the cluster: %s", seconds, lack)
                time.sleep(pause := min(pause * 1.5, 0.25))

    def _asking_for_nodes(self, needs: Sequence[Need]) -> Generator[None, None, None]:
        """Each step keeps up a demand for one more node, if workers that reserve only memory lack room.

        An autoscaler starts no node for memory unless its type declares some, but every type declares CPUs.
        """
        while True:
            if not placement.lacks_memory(nodes := self.nodes(), self._wanted, needs, self._free()):
                yield
                continue
            known = [node.id for node in nodes]
            demand = self._create([({"CPU": 1 / QUANTA}, _other_than(known))])
            try:
                while [node.id for node in nodes] == known:
                    yield
                    nodes = self.nodes()
            finally:
                self._remove(demand)

    def _refusal(self, needs: Sequence[Need], seconds: float) -> str:
        if lack := misfit(self.nodes(), self._wanted, needs):
            return (
                f"the cluster has not grown enough in {seconds:g} s: {lack}. `ray status` shows what its "
                "autoscaler is doing, and start_timeout allows it longer"
            )
        return (
            f"{shortage(needs, self._free())} after {seconds:g} s. Close the executor, actor or task that "
            "holds the rest, ask for fewer, or allow longer with start_timeout"
        )

    def _free(self) -> dict[str, float]:
        with self._session:
            return dict(ray.available_resources())

    def _remove(self, group: Any) -> None:
        self._groups.discard(group)
        with contextlib.suppress(UsageError, RayError), self._session:
            ray.util.remove_placement_group(group)


def _other_than(nodes: Sequence[str]) -> str | None:
    return f"!in({','.join(nodes)})" if nodes else None
