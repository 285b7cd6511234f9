"""The instructions that are submitted within `ex.capture()`, written down instead of run."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from contextvars import ContextVar, copy_context
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar

from tensorrelay._client.token import Owner, Token
from tensorrelay._ir.instruction import Form
from tensorrelay._ir.site import op_of
from tensorrelay._passes.buffers import Buffer, Doubt, Replicas, Value
from tensorrelay_workers.protocol.errors import UsageError

NO_FILES = "a replay touches no file. Do it before or after the capture"
_READS = "it reads a value, and captured ops have not run. Read after the replay; to branch, use tr.where"
_PYTHON = "a replay runs no Python. Call it between replays, or write it as a kernel"
_REFUSED = {
    "export": _READS,
    "import": "an ObjectRef is fetched once. Make the tensor before the capture",
    "call": _PYTHON,
    "object": _PYTHON,
    "file": NO_FILES,
}

_THREADING = ("threading", "concurrent", "anyio", "trio", "outcome")

_Result = TypeVar("_Result")
_WITHIN: ContextVar[tuple[object, ...]] = ContextVar("captures", default=())
"""The keys of the captures that this context is in. A task that a block starts inherits them."""
_PAUSED: ContextVar[bool] = ContextVar("paused", default=False)


class Entry(NamedTuple):
    site: str
    form: Form
    buffers: Sequence[Buffer]
    args: Any


class Captured(Token[None]):
    """Stands for a captured op. It is good for `after=` within its capture, and for nothing else."""

    def __init__(self, owner: Owner, site: str) -> None:
        super().__init__(owner, 0, None, site, 0)
        self._done = True  # Nothing is to wait for it.

    def done(self) -> bool:
        return False

    def _outcome(self) -> NoReturn:
        raise UsageError(f"{self._site} was captured, so it has no outcome. Use the token of graph.replay()")

    def explain(self) -> str:
        return f"{self._site} was captured, and runs only within a replay"

    def cancel(self) -> NoReturn:
        self._outcome()

    @property
    def ref(self) -> NoReturn:
        self._outcome()

    def __repr__(self) -> str:
        return f"<Token {self._site}: captured>"


class Capture:
    """It is written to under the lock."""

    def __init__(self, owner: Owner, site: str) -> None:
        self._owner = owner
        self.site = site
        self.entries: list[Entry] = []
        self.collectives = 0
        self.after: dict[Any, None] = {}
        """What its ops were to wait for outside it, and so every replay does."""
        self.constants: list[object] = []
        """Handles on tensors that were made outside it for its sake, which the graph keeps."""
        self.frozen: list[Buffer] = []
        """Those among them that hold host data."""
        self.written: dict[Buffer, Captured] = {}
        self.wholes: dict[Value, str] = {}
        """The replicated tensors that it takes to be equal at its start, each with a site that uses it."""
        self.doubts: dict[Replicas, Doubt] = {}
        self.cleared: set[Replicas] = set()
        """Those that it has made equal, or has compared."""
        self._workers: dict[Any, str] = {}
        """The other tasks whose ops it took, and the frames of such jobs on threads, each with a site."""
        self._pool_has_run = False
        """Whether a thread pool has submitted ops meanwhile, which were not captured."""
        self._thread = threading.get_ident()
        self._task = _task()
        self._keys = (object(),) if self._task else (object(), self._thread)
        """Outside a task it is also its thread's, and so takes in any event loop that the block runs."""

    def open(self, captures: "dict[object, Capture]") -> None:
        _WITHIN.set((*_WITHIN.get(), self._keys[0]))
        captures.update(dict.fromkeys(self._keys, self))

    def close(self, captures: "dict[object, Capture]") -> None:
        """Needs no lock, so that Ctrl-C has no wait to land in. What is pending still comes here."""
        for key in self._keys:
            captures.pop(key, None)
        _WITHIN.set(tuple(key for key in _WITHIN.get() if key is not self._keys[0]))

    def forget(self) -> None:
        """Tensors that were made in it point at it, and must not keep what it wrote down."""
        self.entries, self.constants, self.frozen = [], [], []
        self.written, self._workers, self._task = {}, {}, None

    def note_task(self, site: str) -> None:
        if (task := _task()) is not None:
            if task is not self._task:
                self._workers[task] = site
        elif threading.get_ident() != self._thread:
            self._workers[_job(sys._getframe())] = site

    def require_work_ended(self, names: Set[str]) -> None:
        """Refuses work that the block started and that is not wholly in it. `names` are those in its code."""
        running = {*map(_job, sys._current_frames().values())}
        for worker, site in self._workers.items():
            if worker in running if isinstance(worker, FrameType) else not _has_ended(worker):
                raise UsageError(
                    f"capture: {site} came from a task that the block started and that is still running. "
                    "Await the task within the block, or start it outside"
                )
        if self._pool_has_run and not names.isdisjoint(("submit", "map", "run_in_executor")):
            raise UsageError(
                "capture: ops that the block gave to a thread pool have run once, and were not captured. "
                "Make those calls in the block itself, or with asyncio.to_thread"
            )

    def follow(self, site: str, after: Sequence[Any]) -> None:
        """Each worker replays in program order, so `after=` among captured ops adds nothing."""
        self.note_task(site)
        for item in after:
            if not (isinstance(item, Token) and item._done and item._failure is None):
                self.after[item] = None

    def token(self, site: str) -> Captured:
        return Captured(self._owner, site)

    def add(
        self, site: str, form: Form, buffers: Sequence[Buffer], args: Any, tokens: list[Token[Any]]
    ) -> None:
        kind, token = form.signatures[form.workers[0]].kind, self.token(site)
        if kind in _REFUSED:
            raise refusal(site, _REFUSED[kind])
        for at, _ in form.writes if kind != "wait" else ():
            for leaf in buffers[at].leaves:
                self.written[leaf] = token
                if leaf.capture is self:
                    leaf.token = token
        self.entries += [Entry(site, form, tuple(buffers), args)] * (kind != "wait")
        tokens += (token,)
        self.collectives += form.is_collective


def current(captures: dict[object, Capture]) -> Capture | None:
    if not _PAUSED.get():
        for key in (*_WITHIN.get(), threading.get_ident()):
            if (capture := captures.get(key)) is not None:
                return capture
        if _is_in_a_pool(sys._getframe()):
            for capture in [*captures.values()]:
                capture._pool_has_run = True
    return None


def outside(calls: Callable[[], _Result]) -> _Result:
    """Runs ops at once, for a tensor that stays the same in every iteration."""
    context = copy_context()  # Not even Ctrl-C can leave that in force.
    context.run(_PAUSED.set, True)
    return context.run(calls)


def refusal(site: str, why: str) -> UsageError:
    return UsageError(f"{op_of(site)}: cannot be captured: {why}")


def _stack(frame: FrameType | None) -> Iterator[tuple[FrameType, str]]:
    """Outwards, each frame with its module."""
    while frame is not None:
        yield frame, str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def _is_in_a_pool(frame: FrameType) -> bool:
    return any(module == "concurrent.futures.thread" for _, module in _stack(frame))


def _job(frame: FrameType) -> FrameType:
    """The frame of the function that a thread was given to run."""
    own = [each for each, module in _stack(frame) if module.partition(".")[0] not in _THREADING]
    return own[-1] if own else frame


def _has_ended(task: Any) -> bool:
    return task.done() if isinstance(task, asyncio.Future) else task.coro.cr_frame is None


def _task() -> object:
    if (loop := asyncio._get_running_loop()) is not None:
        return asyncio.current_task(loop)
    trio = sys.modules.get("trio")
    return trio.lowlevel.current_task() if trio is not None and trio.lowlevel.in_trio_task() else None
