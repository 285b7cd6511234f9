"""Decides how many workers there are, on which device and nodes, and what each reserves."""

import glob
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.protocol.errors import UsageError

WORKER_BYTES = 256 << 20
"""Ray memory that a worker reserves for its process. It reserves no CPU, so users' tasks always have them."""
MAX_A_GPU = 8
DEFAULT_A_NODE = 8


class Node(NamedTuple):
    id: str
    cpus: int
    gpus: int
    memory: int

    @classmethod
    def alive(cls, table: Sequence[dict[str, Any]]) -> list["Node"]:
        """From `ray.nodes()`."""
        names = ("CPU", "GPU", "memory")
        rows = sorted((row for row in table if row["Alive"]), key=lambda row: row["NodeID"])
        return [
            cls(row["NodeID"], *(math.ceil(row["Resources"].get(name, 0)) for name in names)) for row in rows
        ]


class Seat(NamedTuple):
    node: str
    threads: int


class Placement(NamedTuple):
    device: str
    gpu_share: float
    seats: list[Seat]


def place(nodes: Sequence[Node], workers: int | None, device: str) -> Placement:
    gpus = sum(node.gpus for node in nodes)
    if device == "auto":
        device = "cuda" if gpus or _has_hidden_gpu() else "cpu"
    if device == "cuda" and not gpus:
        raise UsageError(
            "Executor: Ray has no GPU to give. If this machine has one, check that nvidia-smi runs, that "
            "Ray was not started with num_gpus=0, and that the cuda12 or cuda13 extra is installed. "
            'Or pass device="cpu"'
        )
    if workers is None:
        by_cores = sum(min(node.cpus, DEFAULT_A_NODE, _room(node, 0)) for node in nodes)
        workers = gpus if device == "cuda" else max(by_cores, 1)
    sharing = min(-(-workers // gpus), MAX_A_GPU) if device == "cuda" else 0
    share = math.floor(10_000 / sharing) / 10_000 if sharing else 0

    room = sum(_room(node, share) for node in _eligible(nodes, share))
    if workers > room:
        each = f"at most {MAX_A_GPU} share each of its {gpus} GPUs, and " if share else ""
        raise UsageError(
            f"Executor: asked for {workers:,} workers, but this cluster can place {room:,}: {each}each "
            f"reserves {WORKER_BYTES >> 20} MiB of a node's memory. Ask for fewer, or add nodes"
        )
    taken: Counter[str] = Counter()
    chosen = []
    for _ in range(workers):
        chosen.append(_emptiest(nodes, taken, share))
        taken[chosen[-1].id] += 1
    return Placement(device, share, [Seat(node.id, max(node.cpus // taken[node.id], 1)) for node in chosen])


def shortage(placement: Placement, free: Mapping[str, float]) -> str | None:
    """Says so if others hold what the workers need. `free` is from `ray.available_resources()`."""
    count = len(placement.seats)
    gpus, memory = count * placement.gpu_share, count * WORKER_BYTES
    if free.get("GPU", 0) < gpus - 1e-6:
        lack = f"{gpus:.3g} GPUs, but {free.get('GPU', 0):.3g} are"
    elif free.get("memory", 0) < memory:
        lack = f"{memory >> 20:,} MiB of Ray's memory, but {int(free.get('memory', 0)) >> 20:,} MiB are"
    else:
        return None
    return (
        f"Executor: workers={count} needs {lack} free. "
        "Close the executor, actor or task that holds the rest, or ask for fewer"
    )


def reseat(nodes: Sequence[Node], placement: Placement, index: int) -> Seat:
    """A replacement's seat: the same while its node lives, or while no other node has room."""
    seat = placement.seats[index]
    taken = Counter(other.node for other in placement.seats)
    if any(node.id == seat.node for node in nodes) or not any(
        taken[node.id] < _room(node, placement.gpu_share) for node in _eligible(nodes, placement.gpu_share)
    ):
        return seat
    node = _emptiest(nodes, taken, placement.gpu_share)
    return Seat(node.id, max(node.cpus // (taken[node.id] + 1), 1))


def _eligible(nodes: Sequence[Node], share: float) -> Sequence[Node]:
    """A node with no CPU, as a head often is, gets CPU workers only when there is no other."""
    return [node for node in nodes if (node.gpus if share else node.cpus)] or nodes


def _room(node: Node, share: float) -> int:
    by_memory = node.memory // WORKER_BYTES
    return min(by_memory, node.gpus * int(1 / share)) if share else by_memory


def _emptiest(nodes: Sequence[Node], taken: Counter[str], share: float) -> Node:
    open_nodes = [node for node in _eligible(nodes, share) if taken[node.id] < _room(node, share)]
    return min(open_nodes, key=lambda node: taken[node.id] / max(node.gpus if share else node.cpus, 1))


def _has_hidden_gpu() -> bool:
    """Whether this machine has a GPU that Ray missed, as it does when the driver library does not load."""
    return bool(glob.glob("/dev/nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
