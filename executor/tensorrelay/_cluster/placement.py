"""Decides how many workers there are, what each reserves, and which nodes suit them best. No Ray."""

import glob
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorrelay._client.request import QUANTA, Wanted
from tensorrelay_workers.protocol.errors import UsageError

WORKER_BYTES = 256 << 20
"""Ray memory that a worker reserves for its process. It reserves no CPU, so users' tasks always have them."""
MAX_A_GPU = 8
"""Unless `gpus_per_worker` says otherwise."""
DEFAULT_A_NODE = 8
MAX_AWAITED = 10_000
"""The most workers that a cluster is asked to grow for."""

_TYPE = "accelerator_type:"
"""Ray gives a node one of this resource for its kind of GPU."""


class Node(NamedTuple):
    id: str
    resources: Mapping[str, float]

    @classmethod
    def alive(cls, table: Sequence[dict[str, Any]]) -> list["Node"]:
        """From `ray.nodes()`."""
        rows = sorted((row for row in table if row["Alive"]), key=lambda row: row["NodeID"])
        return [cls(row["NodeID"], row["Resources"]) for row in rows]

    def count(self, resource: str) -> int:
        return math.ceil(self.resources.get(resource, 0))


class Need(NamedTuple):
    """One worker's."""

    device: str
    bundle: Mapping[str, float]

    def suits(self, node: Node) -> bool:
        return all(node.count(name) for name in self.bundle)

    def as_demand(self) -> "Need":
        """What to ask an autoscaler for. Many node types declare no memory, but a bundle cannot be empty."""
        others = {name: amount for name, amount in self.bundle.items() if name != "memory"}
        return self._replace(bundle=others) if others else self


class Bundle(NamedTuple):
    """A bundle of the placement group: one worker's need, or a whole GPU for the workers that share it."""

    need: Need
    """Of each worker."""
    workers: Sequence[int]
    whole_gpu: bool = False
    node: str | None = None
    """The node that it is tied to."""

    def total(self) -> Need:
        amounts = {name: amount * len(self.workers) for name, amount in self.need.bundle.items()}
        return Need(self.need.device, amounts | ({"GPU": 1} if self.whole_gpu else {}))


class Floor:
    """The living nodes, and the workers that one executor has on them."""

    def __init__(
        self, nodes: Sequence[Node], wanted: Wanted, seated: Iterable[tuple[Need, str]] = ()
    ) -> None:
        self._nodes = nodes
        self._wanted = wanted
        self._workers: Counter[str] = Counter()
        self._used: defaultdict[tuple[str, str], float] = defaultdict(float)
        for need, node in seated:
            self._seat(need, node)

    def barred(self, need: Need) -> list[str]:
        """A node with no CPU, as a head often is, gets CPU workers only if no other is there or awaited."""
        # One that has the custom resources was asked for, and no other like it may ever come.
        awaited = self._wanted.start_timeout and not self._wanted.resources
        better = awaited or any(node.count("CPU") and need.suits(node) for node in self._nodes)
        return [node.id for node in self._nodes if need.device == "cpu" and better and not node.count("CPU")]

    def rooms(self, need: Need) -> dict[str, int]:
        """How many more such workers fit, on each node that has room for any."""
        barred = set(self.barred(need))
        rooms = {node.id: self._room(node, need) for node in self._nodes if node.id not in barred}
        return {node: room for node, room in rooms.items() if room > 0}

    def take(self, need: Need, count: int) -> list[str] | None:
        """A node for each of that many workers, or None if they do not fit."""
        rooms = self.rooms(need)
        if count > sum(rooms.values()):
            return None
        sizes = {node.id: max(node.count(_unit(need)), 1) for node in self._nodes}

        def rank(node: str) -> tuple[float, ...]:
            # Whatever the placement, no GPU gets a further worker while another has fewer.
            crowding = self._workers[node] // sizes[node] if _shares_out(need, self._wanted) else 0
            return crowding, *preference(node)

        def preference(node: str) -> tuple[float, ...]:
            workers, size = self._workers[node], sizes[node]
            if self._wanted.placement == "pack":
                return -workers, -min(rooms[node], count), -size
            return (workers, -size) if self._wanted.placement == "spread" else (workers / size,)

        chosen = []
        for _ in range(count):
            chosen.append(node := min(filter(rooms.get, rooms), key=rank))
            rooms[node] -= 1
            self._seat(need, node)
        return chosen

    def _seat(self, need: Need, node: str) -> None:
        self._workers[node] += 1
        for name in need.bundle:
            self._used[node, name] += _taken(need, name)

    def _room(self, node: Node, need: Need) -> int:
        return min(
            math.floor((node.resources.get(name, 0) - self._used[node.id, name]) / _taken(need, name) + 1e-6)
            for name in need.bundle
        )


def place(nodes: Sequence[Node], wanted: Wanted) -> tuple[list[Need], list[str] | None]:
    """Each worker's need, and its node. There are no nodes if the cluster has to grow first."""
    crews = [_crew(nodes, wanted, device, count) for device, count in wanted.counts.items()]
    chosen = _choose(nodes, wanted, crews)
    if isinstance(chosen, str) and (not wanted.start_timeout or any(n > MAX_AWAITED for _, n in crews)):
        raise UsageError(f"Executor: {chosen}. If the cluster autoscales, give it time with start_timeout")
    return [need for need, count in crews for _ in range(count)], None if isinstance(chosen, str) else chosen


def on_chosen_nodes(
    nodes: Sequence[Node], wanted: Wanted, needs: Sequence[Need], chosen: Sequence[str]
) -> list[Bundle]:
    """Ray fills one GPU with fractions before it starts on the next, so workers that share get whole GPUs."""
    bundles = []
    for node in nodes:
        here = [index for index, each in enumerate(chosen) if each == node.id]
        bundles += _bundles(wanted, needs, here, node.count("GPU"), node.id)
    return bundles


def on_free_gpus(wanted: Wanted, needs: Sequence[Need], free: int) -> Iterator[list[Bundle]]:
    """Ways to share out at most `free` GPUs, the most first. Each takes more than fractions would."""
    fewest = math.ceil(sum(need.bundle["GPU"] for need in needs if _shares_out(need, wanted)))
    if fewest:
        for gpus in range(min(free, sum(need.device == "cuda" for need in needs)), fewest, -1):
            yield _bundles(wanted, needs, range(len(needs)), gpus, None)


def _bundles(
    wanted: Wanted, needs: Sequence[Need], workers: Sequence[int], gpus: int, node: str | None
) -> list[Bundle]:
    sharing = [index for index in workers if _shares_out(needs[index], wanted)]
    whole = [Bundle(needs[first], sharing[gpu::gpus], True, node) for gpu, first in enumerate(sharing[:gpus])]
    alone = [index for index in workers if not _shares_out(needs[index], wanted)]
    return whole + [Bundle(needs[index], [index], False, node) for index in alone]


def _shares_out(need: Need, wanted: Wanted) -> bool:
    """Whether there are more such workers than GPUs, and the user has left their shares to us."""
    return wanted.gpu_share is None and need.bundle.get("GPU", 1) < 1


def lacks_memory(
    nodes: Sequence[Node], wanted: Wanted, needs: Sequence[Need], free: Mapping[str, float]
) -> bool:
    """Whether workers that ask an autoscaler for memory alone need another node."""
    plain = [need for need in needs if "memory" in need.as_demand().bundle]
    return bool(plain) and (
        free.get("memory", 0) < len(plain) * WORKER_BYTES
        or sum(Floor(nodes, wanted).rooms(plain[0]).values()) < len(plain)
    )


def misfit(nodes: Sequence[Node], wanted: Wanted, needs: Sequence[Need]) -> str | None:
    """Why these nodes could not hold them even if nobody else used any."""
    kinds = {need.device: need for need in needs}.values()
    chosen = _choose(nodes, wanted, [(need, needs.count(need)) for need in kinds])
    return chosen if isinstance(chosen, str) else None


def shortage(needs: Sequence[Need], free: Mapping[str, float]) -> str:
    """Why Ray has not placed them. `free` is from `ray.available_resources()`."""
    total: defaultdict[str, float] = defaultdict(float)
    for need in needs:
        for name, amount in need.as_demand().bundle.items():
            total[name] += amount
    subject = f"workers={len(needs)} needs"
    for name, amount in total.items():
        if (left := free.get(name, 0)) < amount - 1e-6:
            if name.startswith(_TYPE):
                return f"{subject} GPUs of the type {name.removeprefix(_TYPE)}, but none is free"
            return f"{subject} {_worded(name, amount)}, but {_figure(name, left)} are free"
    everything = ", ".join(_worded(name, amount) for name, amount in total.items())
    return f"{subject} {everything}, and what is free is not on nodes that suit, or is too scattered"


def _crew(nodes: Sequence[Node], wanted: Wanted, device: str, count: int | None) -> tuple[Need, int]:
    if device == "auto":
        device = "cuda" if any(node.count("GPU") for node in nodes) or _has_hidden_gpu() else "cpu"
    bundle = {"memory": WORKER_BYTES, **wanted.resources}
    if device == "cuda":
        kind = {f"{_TYPE}{wanted.accelerator_type}": 1 / QUANTA} if wanted.accelerator_type else {}
        bundle = {"GPU": 1, **kind, **bundle}
    need = Need(device, bundle)
    units = {node.id: node.count(_unit(need)) for node in nodes if need.suits(node)}
    if device == "cuda":
        gpus = sum(units.values())
        sharing = min(-(-count // gpus), MAX_A_GPU) if count and gpus else 1
        bundle["GPU"] = math.floor((wanted.gpu_share or 1 / sharing) * QUANTA + 1e-6) / QUANTA
    if count is None:
        most = math.inf if device == "cuda" else DEFAULT_A_NODE
        rooms = Floor(nodes, wanted).rooms(need)
        count = max(int(sum(min(units[node], room, most) for node, room in rooms.items())), 1)
    return need, count


def _choose(nodes: Sequence[Node], wanted: Wanted, crews: Sequence[tuple[Need, int]]) -> list[str] | str:
    """A node for each worker, or why there is none."""
    floor, chosen = Floor(nodes, wanted), {}
    # Those with a GPU have fewer nodes to choose from.
    for need, count in sorted(crews, key=lambda crew: crew[0].device != "cuda"):
        if (seats := floor.take(need, count)) is None:
            return _lack(nodes, wanted, need, count, floor)
        chosen[need.device] = seats
    return [node for need, _ in crews for node in chosen[need.device]]


def _lack(nodes: Sequence[Node], wanted: Wanted, need: Need, count: int, floor: Floor) -> str:
    present = {name for node in nodes for name in node.resources if node.count(name)}
    lacking = next((name for name in need.bundle if name not in present), "")
    if lacking == "GPU":
        return (
            "Ray has no GPU to give. If this machine has one, check that nvidia-smi runs, that Ray was not "
            'started with num_gpus=0, and that the cuda12 or cuda13 extra is installed. Or pass device="cpu"'
        )
    if lacking.startswith(_TYPE):
        types = sorted(name.removeprefix(_TYPE) for name in present if name.startswith(_TYPE))
        return (
            f"no node has the accelerator_type {wanted.accelerator_type!r}; Ray knows of "
            f"{', '.join(types) or 'none'}. Name one that is there, or add such a node"
        )
    if lacking in wanted.resources:
        return f"no node has the resource {lacking!r}. Start one with `ray start --resources`"
    workers, reserved = "workers", [_worded(name, amount) for name, amount in need.bundle.items()]
    if len(wanted.counts) > 1:
        workers = f"{need.device} workers"
    if need.device == "cuda":
        gpus = sum(node.count("GPU") for node in nodes if need.suits(node))
        reserved[0] = f"{need.bundle['GPU']:g} of the {gpus} GPUs that suit"
    where = ", on a node that has a CPU" if floor.barred(need) else ""
    return (
        f"asked for {count:,} {workers}, but this cluster can place {sum(floor.rooms(need).values()):,}: "
        f"each reserves {', '.join(reserved)}{where}. Ask for fewer, or add nodes"
    )


def _worded(name: str, amount: float) -> str:
    if name.startswith(_TYPE):
        return f"of the type {name.removeprefix(_TYPE)}"
    return f"{_figure(name, amount)} " + {"GPU": "GPUs", "memory": "of Ray's memory"}.get(
        name, f"of {name!r}"
    )


def _figure(name: str, amount: float) -> str:
    return f"{int(amount) >> 20:,} MiB" if name == "memory" else f"{amount:.3g}"


def _unit(need: Need) -> str:
    return "GPU" if need.device == "cuda" else "CPU"


def _taken(need: Need, name: str) -> float:
    """A share cannot straddle two GPUs, so one of 0.4 takes half of one."""
    amount = need.bundle[name]
    return 1 / math.floor(1 / amount + 1e-6) if name == "GPU" else amount


def _has_hidden_gpu() -> bool:
    """Whether this machine has a GPU that Ray missed, as it does when the driver library does not load."""
    return bool(glob.glob("/dev/nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
