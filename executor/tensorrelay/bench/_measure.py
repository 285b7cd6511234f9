"""How every benchmark times its contenders, checks them, and states a result."""

import contextlib
import importlib
import os
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil
from threadpoolctl import ThreadpoolController

import tensorrelay as tr
from tensorrelay.bench._figures import Figure
from tensorrelay.bench._hardware import machine

# BLAS and OpenMP threads spin for a while after their work, on the cores that the next contender needs.
_SETTLE_SECONDS = 0.15

HEADINGS = ("Work", "Tensorrelay", "Peer", "Peer's", "Ratio", "Target", "Met")

_Name = TypeVar("_Name")


class WrongResultError(tr.Error):
    """A contender's answer is wrong, so its time means nothing."""


@dataclass(frozen=True)
class Row:
    work: str
    value: float
    """Tensorrelay's measurement."""
    unit: str
    peer: str | None = None
    peer_value: float | None = None
    compared_as: Literal["speed", "time", "memory"] | None = None
    """How `ratio` reads: Tensorrelay's speed over the peer's, or its time or memory over the peer's."""
    ratio: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    """The target: for the ratio if there is one, else for the value."""

    @property
    def met(self) -> bool | None:
        figure = self.value if self.ratio is None else self.ratio
        if self.at_least is not None:
            return figure >= self.at_least
        return None if self.at_most is None else figure <= self.at_most

    def cells(self) -> list[str]:
        """As text, under HEADINGS."""
        suffix = f" {self.unit}" if self.ratio is None else "x"
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        return [
            self.work,
            _amount(self.value, self.unit),
            self.peer or "",
            "" if self.peer_value is None else _amount(self.peer_value, self.unit),
            "" if self.ratio is None else f"{_amount(self.ratio)}x the {self.compared_as}",
            " ".join(f"{sign} {bound:g}{suffix}" for sign, bound in bounds if bound is not None),
            {None: "", True: "yes", False: "NO"}[self.met],
        ]


def _amount(value: float, unit: str = "") -> str:
    return f"{value:{',.0f' if abs(value) >= 100 else '.3g'}} {unit}".rstrip()


_PER_SECOND = {"us": 1e6, "ms": 1e3}


def faster(work: str, unit: str, ours: float, peer: str, theirs: float, at_least: float | None = None) -> Row:
    """From two times in seconds."""
    scale = _PER_SECOND[unit]
    return Row(work, ours * scale, unit, peer, theirs * scale, "speed", theirs / ours, at_least=at_least)


def within(work: str, unit: str, ours: float, peer: str, theirs: float, at_most: float | None = None) -> Row:
    """From two times in seconds."""
    scale = _PER_SECOND[unit]
    return Row(work, ours * scale, unit, peer, theirs * scale, "time", ours / theirs, at_most=at_most)


@dataclass(frozen=True)
class Report:
    benchmark: str
    settings: dict[str, Any]
    rows: list[Row]
    machine: dict[str, Any] = field(default_factory=machine)
    """The driver's."""
    nodes: list[dict[str, Any]] = field(default_factory=list)
    """Those that the workers were on."""
    notes: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "rows": [{**asdict(row), "met": row.met} for row in self.rows]}


def require_peers(command: str, *modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise tr.UsageError(
                f"{command} compares with {module}, which is not installed: pip install '.[bench]' in a clone"
            ) from error


def placement(ex: tr.Executor) -> dict[str, Any]:
    return {"device": ex.workers[0].device, "workers": len(ex.workers)}


def interleaved(contenders: Mapping[_Name, Callable[[], float]], repeats: int) -> dict[_Name, float]:
    """The median of each contender's samples, after one that warms it up.

    They take turns, and a different one goes first each round, so that drift falls on all alike.
    """
    names = list(contenders)
    samples: dict[_Name, list[float]] = {name: [] for name in names}
    for turn in range(repeats + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_SETTLE_SECONDS)
            samples[name].append(contenders[name]())
    return {name: statistics.median(taken[1:]) for name, taken in samples.items()}


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def each(op: Callable[[], Any], count: int, finish: Callable[[Any], object] = id) -> float:
    """Seconds an op, with `finish` to wait for the last. Each result is dropped before the next op."""

    def run() -> None:
        for _ in range(count - 1):
            op()
        finish(op())

    return seconds(run) / count


def resident_in(pids: Iterable[int]) -> Callable[[], int]:
    processes = [*map(psutil.Process, pids)]
    return lambda: sum(process.memory_info().rss for process in processes)


@contextlib.contextmanager
def peak(resident: Callable[[], int]) -> Iterator[list[int]]:
    """Its one item is the most that `resident` has given during the block."""
    most, ended = [resident()], threading.Event()

    def watch() -> None:
        while not ended.wait(0.01):
            most[0] = max(most[0], resident())

    (thread := threading.Thread(target=watch)).start()
    try:
        yield most
    finally:
        ended.set()
        thread.join()


def doublings(most: int) -> list[int]:
    """1, 2, 4 and so on, and then `most`."""
    return sorted({*(1 << power for power in range(most.bit_length())), most})


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def use_cores(allowed: list[int]) -> None:
    """Run on a worker, this gives it as many cores as a peer has threads, however many threads it has."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, allowed)


def use_one_core(seat: int) -> None:
    """`seat` tells this process from the others that have the same cores."""
    for pool in ThreadpoolController().lib_controllers:
        # The public way does nothing to OpenBLAS once another thread has set a limit, as a worker's has.
        getattr(pool, "_real_set_num_threads", pool.set_num_threads)(1)
        if pool.num_threads != 1:
            raise tr.UsageError(f"bench: cannot limit {pool.filepath} to one thread")
    allowed = cores()
    use_cores([allowed[seat % len(allowed)]])


def _room() -> Hashable:
    """Equal for processes that have the same cores. Several of Ray's nodes, such as pods, may share them."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), *cores()


def confine(ex: tr.Executor) -> list[int]:
    """Gives each CPU worker one thread and a core, and returns their seats.

    Left alone, one worker would use as many as two do.
    """
    calls = [ex.call(_room, on=worker.index) for worker in ex.workers if ex.workers[0].device == "cpu"]
    rooms = [call.result() for call in calls]
    seats = [rooms[:at].count(room) for at, room in enumerate(rooms)]
    for at, seat in enumerate(seats):
        ex.call(use_one_core, seat, on=at).result()
    return seats


def check(right: object, what: str) -> None:
    if not right:
        raise WrongResultError(f"{what} gave a wrong result")
