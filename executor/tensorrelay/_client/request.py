"""An Executor's arguments, checked."""

import math
import numbers
import os
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorrelay_workers.cache.settings import CacheSettings
from tensorrelay_workers.comm.sockets import PORTS_VARIABLE, parse_ports
from tensorrelay_workers.protocol.errors import UsageError

QUANTA = 10_000
"""Ray counts a resource in this many parts."""

_DEVICES = ("cpu", "cuda")
_BUILT_IN = {
    "CPU": "Workers reserve none",
    "GPU": "Use gpus_per_worker",
    "memory": "Use memory_limit",
    "object_store_memory": "Ray cannot reserve it",
    "bundle": "The name is Ray's own",
}


class Wanted(NamedTuple):
    """The workers that an executor asks a cluster for."""

    counts: Mapping[str, int | None]
    """By device, which may be "auto" if it is the only one. None leaves the number to the cluster."""
    gpu_share: float | None
    accelerator_type: str | None
    resources: Mapping[str, float]
    placement: str | None
    start_timeout: float | None

    @classmethod
    def checked(
        cls,
        workers: Any = None,
        device: Any = "auto",
        gpus_per_worker: Any = None,
        accelerator_type: Any = None,
        resources: Any = None,
        placement: Any = None,
        start_timeout: Any = None,
    ) -> "Wanted":
        counts = _counts(workers, device)
        if gpus_per_worker is not None:
            wanted = "1, or a fraction of at least 0.0001, as a worker uses one GPU"
            gpus_per_worker = _number("gpus_per_worker", gpus_per_worker, 1 / QUANTA, 1, wanted)
        if accelerator_type is not None and not (isinstance(accelerator_type, str) and accelerator_type):
            raise _refusal("accelerator_type", 'a name such as "H100"', accelerator_type)
        if gpus_per_worker or accelerator_type:
            counts = {"cuda": counts["auto"]} if "auto" in counts else counts
            if "cuda" not in counts:
                raise UsageError(
                    "Executor: gpus_per_worker and accelerator_type are for CUDA workers, and only CPU "
                    "workers were asked for. Leave them out, or choose nodes with resources"
                )
        if not (placement is None or (isinstance(placement, str) and placement in ("pack", "spread"))):
            raise _refusal("placement", '"pack" or "spread"', placement)
        if start_timeout is not None:
            start_timeout = _number("start_timeout", start_timeout, 0, 1e9, "seconds, 0 or more and finite")
        return cls(counts, gpus_per_worker, accelerator_type, _custom(resources), placement, start_timeout)


class Request(NamedTuple):
    wanted: Wanted
    address: str | None
    cache: CacheSettings
    memory_limit: int | None
    spill_dir: str | None
    ports: str | None
    """This process's value of PORTS_VARIABLE."""
    withdrawn: threading.Event
    """Set when the executor ends, so that a start that is still under way stops early."""

    @classmethod
    def checked(
        cls, wanted: Wanted, address: Any, cache: CacheSettings, memory_limit: Any, spill_dir: Any = None
    ) -> "Request":
        if not isinstance(address, str | None):
            raise _refusal("address", 'a string such as "host:6379"', address)
        memory_limit = None if memory_limit is None else _count("memory_limit", memory_limit, 1)
        parse_ports(ports := os.environ.get(PORTS_VARIABLE))
        return cls(wanted, address, cache, memory_limit, _folder(spill_dir), ports, threading.Event())

    def require_wanted(self) -> None:
        if self.withdrawn.is_set():
            raise UsageError("Executor: it was closed or interrupted while it started. Make a new Executor")


def _counts(workers: Any, device: Any) -> dict[str, int | None]:
    if not (isinstance(device, str) and device in ("auto", *_DEVICES)):
        raise _refusal("device", '"auto", "cpu" or "cuda"', device)
    if not isinstance(workers, Mapping):
        return {device: None if workers is None else _count("workers", workers, 1)}
    if not set(workers) <= set(_DEVICES):
        raise _refusal("workers", 'a number, or one for each device, as in {"cuda": 2, "cpu": 4}', workers)
    counts: dict[str, int | None] = {
        name: count for name, value in workers.items() if (count := _count(f"workers[{name!r}]", value, 0))
    }
    if not counts:
        raise _refusal("workers", "at least 1 in all", workers)
    if device != "auto" and set(counts) != {device}:
        raise UsageError(f"Executor: workers is {counts}, but device is {device!r}. Leave device out")
    return counts


def _custom(resources: Any) -> dict[str, float]:
    if resources is None:
        return {}
    if not (isinstance(resources, Mapping) and all(isinstance(name, str) and name for name in resources)):
        raise _refusal("resources", 'a dict such as {"ssd": 1}', resources)
    for name in _BUILT_IN.keys() & resources.keys():
        raise UsageError(f"Executor: resources is for custom ones, got {name!r}. {_BUILT_IN[name]}")
    return {
        name: _number(f"resources[{name!r}]", amount, 1 / QUANTA, 1e14, "from 0.0001 to 1e14")
        for name, amount in resources.items()
    }


def _folder(spill_dir: Any) -> str | None:
    """Absolute, because a worker has a working directory of its own."""
    if spill_dir is None:
        return None
    path = os.fspath(spill_dir) if isinstance(spill_dir, os.PathLike) else spill_dir
    if not (isinstance(path, str) and path) or "\0" in path or "://" in path:
        raise _refusal("spill_dir", "the path of a folder on each node's own disk", spill_dir)
    return os.path.abspath(os.path.expanduser(path))


def _count(name: str, value: Any, least: int) -> int:
    if _is_number(value) and least <= value < math.inf and value % 1 == 0:
        return int(value)
    raise _refusal(name, f"a whole number of at least {least}", value)


def _number(name: str, value: Any, least: float, most: float, wanted: str) -> float:
    if _is_number(value) and least <= value <= most:
        return float(value)
    raise _refusal(name, wanted, value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _refusal(name: str, wanted: str, value: Any) -> UsageError:
    return UsageError(f"Executor: {name} must be {wanted}, got {value!r:.80}")
