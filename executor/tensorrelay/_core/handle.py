"""What tensors and objects have in common: a counted reference to a buffer on one worker."""

from typing import TYPE_CHECKING, Any, NoReturn

from tensorrelay._core.lane import Lane
from tensorrelay._core.token import Token
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout

if TYPE_CHECKING:
    from tensorrelay._core.capture import Capture
    from tensorrelay._core.chains import Node
    from tensorrelay._core.driver import Driver
    from tensorrelay._core.replicas import Replicas

COLLECTED = "the garbage collector"


class Buffer:
    """Its id is never reused, so an old handle cannot reach a new tensor, on a replacement or anywhere."""

    __slots__ = (
        "calls",
        "capture",
        "driver",
        "freed",
        "handles",
        "id",
        "is_element",
        "lane",
        "node",
        "pins",
        "readers",
        "replicas",
        "token",
    )

    token: Token[Any]

    def __init__(self, driver: "Driver", buffer_id: int, lane: Lane) -> None:
        self.driver = driver
        self.id = buffer_id
        self.lane = lane
        self.handles = 0
        self.pins = 0
        """How many of those handles are held by graphs that write it."""
        self.freed = False
        self.capture: Capture | None = None
        """The capture in which it was made, until that is first replayed."""
        self.node: Node | None = None
        """The op that is to fill it, while that is pending."""
        self.readers: dict[Node, None] = {}
        """The pending ops that read it. They keep it alive, as handles do."""
        self.is_element = False
        """Whether it holds the value of `x[i]`, or one computed from that. Nothing may write it."""
        self.replicas: tuple[Replicas, ...] = ()
        self.calls = 0
        """How many of the user's functions have been given it, any of which may have written it."""


class Handle:
    __slots__ = ("__weakref__", "_buffer", "_ended", "_identity", "_layout")

    def __init__(self, buffer: Buffer, layout: Layout) -> None:
        """Internal. The caller holds the driver's lock, unless the buffer is new."""
        self._buffer = buffer
        self._layout = layout
        self._identity = object()
        """Stands for the handle in a key without keeping it alive. Unlike `id`, it is never reused."""
        self._ended = ""
        buffer.handles += 1

    @property
    def worker(self) -> int:
        """The index of the worker that holds it."""
        return self._buffer.lane.index

    @property
    def token(self) -> Token[Any]:
        """The latest write submitted to its buffer, through any view. Asking launches a pending result."""
        driver = self._buffer.driver
        if self._buffer.node is not None or driver.fusion.staged:
            with driver.lock:
                driver.fusion.before((self,))
        if driver.captures and (capture := driver.capture()) is not None:
            return capture.written.get(self._buffer) or self._buffer.token
        return self._buffer.token

    def _require_alive(self, op: str) -> None:
        if self._ended:
            raise UsageError(f"{op}: {self!r} was ended by {self._ended}. Destroy it after its last use")

    def _refuse_if_element(self, op: str) -> None:
        if self._buffer.is_element and self._layout.size:
            raise UsageError(
                f"{op}: cannot write to an element such as x[3], or a number computed from one: that is a "
                "value, and writing it would not change x. Write to the view x[3, ...], assign x[3] = value, "
                "or take x[3].copy() for a tensor of its own"
            )

    def _end(self, by: str) -> None:
        """Only enqueues, so it may run anywhere, in the middle of the driver's own work too."""
        buffer = self._buffer
        self._ended = by
        del self._identity
        buffer.driver.garbage.append(buffer)
        # The end of a pending op's operand frees nothing, and can start only what is staged.
        if not buffer.readers or buffer.driver.fusion.staged:
            buffer.driver.wake()

    def __del__(self) -> None:
        if not getattr(self, "_ended", True):
            # In a reference cycle, another object's finaliser may still use the handle after this.
            self._end(COLLECTED)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"{self!r} does not pickle: it is a handle that only its executor can use. "
            "Pass it to ex.call as an argument, or give a Ray task ex.read(tensor).ref"
        )


class WorkerObject(Handle):
    """A handle to a Python object that stays on a worker. `ex.call` passes the object in its place."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<WorkerObject on worker {self.worker}>"
