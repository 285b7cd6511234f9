"""What the engine needs from the worker around it."""

from typing import Protocol

from tensorrelay_workers.engine.op import Job, Op, Step
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Stored


class Actions(Protocol):
    """What the engine asks of its worker. None of these may call back into the engine before returning."""

    @property
    def steps(self) -> dict[bytes, Step]:
        """The steps prepared so far."""

    def prepare(self, signature: bytes) -> Step:
        """If the step cannot run yet, `Engine.loaded` follows."""

    def start(self, op: Op, job: Job) -> None:
        """Runs a slow op, or a slow stretch of a rank. `Engine.finished` follows."""

    def watch(self, op: Op, verdict: Job) -> None:
        """Waits, beside other ops, for what a step's `screen` gave. `Engine.screened` follows."""

    def fetch(self, op: Op, external: int, stored: Stored) -> None:
        """A RESOLVE control with what was stored follows."""

    def free(self, buffer: int) -> None: ...

    def resident(self, buffer: int) -> bool:
        """Whether the buffer has its memory on the device."""

    @property
    def can_spill(self) -> bool: ...

    def has_spilled(self) -> bool:
        """Whether any buffer may be off the device."""

    def memory(self, wanted: int) -> tuple[int, float]:
        """Bytes in use and bytes free, as far as that matters for a request of this size."""

    def explain(self, error: BaseException, op_id: int, site: str) -> Failure: ...


class Ranks(Protocol):
    """Runs the worker's ranks in collectives. The same holds for these as for `Actions`."""

    @property
    def pinned(self) -> Op | None:
        """A rank that has promised its peers to act at once. Nothing else may start until it is free."""

    def admit(self, op: Op) -> None: ...

    def proceed(self, op: Op) -> Job | None:
        """Goes on until it has slow work, or must wait for `Engine.wake`. StopIteration has its result."""

    def end(self, op: Op, *, failed: bool) -> list[int]:
        """Gives the buffers to free."""
