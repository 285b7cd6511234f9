"""What the engine knows of an op."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.signature import READ, WRITE, Signature, Windows

Run = Callable[[Sequence[int], Any, Sequence[Any]], Any]
"""Takes an op's buffer ids, its args and what its external dependencies brought. Gives any result."""

Job = Callable[[], Any]
"""Work that runs outside the engine."""

COVER = 4
"""Beside READ and WRITE in a claim: the write replaces the whole buffer."""
ALONE = 8
"""Beside READ in a claim: it is ordered as a write, but its failure poisons nothing."""


PROVEN_RUNS = 16
"""After so many brief runs in a row, a user's kernel is launched as any small kernel is."""


class Step:
    """What all ops of one signature share."""

    __slots__ = (
        "_brief_runs",
        "access",
        "alone",
        "arena",
        "cost",
        "drains",
        "is_collective",
        "is_opaque",
        "kind",
        "legs",
        "lower",
        "metered",
        "plain",
        "quick",
        "run",
        "scratch",
        "screen",
        "sizes",
        "slots",
        "slow",
        "waiting",
        "windows",
    )

    def __init__(self, signature: Signature, cost: float, *, slow: bool) -> None:
        self.kind = "replay" if signature.params.get("pattern") == "replay" else signature.kind
        # A user's function may write what it has not listed: NumPy's `at` ignores the read-only flag.
        read = READ | ALONE * (signature.kind in ("call", "object"))
        self.access = tuple(
            read if operand.access == READ else operand.access | COVER * operand.covers
            for operand in signature.operands
        )
        self.sizes = tuple(item.layout.capacity * item.layout.itemsize for item in signature.operands)
        """The bytes of each operand's whole buffer."""
        self.cost = cost
        """A guess in microseconds, which paces how often the engine looks up from its work."""
        self.slow = slow
        """Whether it runs outside the engine, which meanwhile goes on answering."""
        self.metered: bool = signature.params.get("metered", False)
        """Whether its first external dependency is credit, for which it asks once it lacks nothing else."""
        self.drains: bool = signature.params.get("drains", False)
        """Whether it waits for every op before it, however that ends."""
        self.is_collective = signature.is_collective
        """Whether it is a collective's rank, whose `run` gives a coroutine."""
        self.slots: Sequence[int] = signature.params["buffers"] if self.is_collective else ()
        """For each operand of a collective, a position among the buffers, which all ranks are sent alike."""
        self.windows = Windows(*signature.params.pop("windows", (0, ())))
        self.scratch = 0
        """The bytes that a rank keeps while it runs, as a buffer whose id is the op's, negated."""
        self.arena = 0
        """The bytes of a graph's temporaries, which its recording holds."""
        self.run: Run | None = None
        self.screen: Run | None = None
        """Starts a check on the device, and gives a job that raises if the op must not run."""
        self.plain: Run | None = None
        """`run`, without what a trace wraps it in."""
        self.quick: Run | None = None
        """`run`, if the engine may call it directly."""
        self.waiting: list[Op] = []
        """Ops held until its kernels are loaded."""
        self.lower: Callable[[], Any] | None = None
        """Gives its `legs`, if it is a kernel or a small collective."""
        self.legs: Any = None
        self.alone: dict[int, Any] = {}
        """These two are the player's."""
        self.is_opaque = signature.kind == "launch" and signature.params["language"] == "c"
        """Whether it is a user's kernel, of which only its runs tell how long it takes."""
        self._brief_runs = 0

    @property
    def is_playable(self) -> bool:
        return self.lower is not None and not self.slow

    def note_time(self, *, is_brief: bool) -> None:
        if self.is_opaque and self.run is not None:
            self._brief_runs = self._brief_runs + 1 if is_brief else 0
            self.slow = self._brief_runs < PROVEN_RUNS
            self.provide(self.run)

    def provide(self, run: Run) -> None:
        self.run = run
        self.quick = None if self.slow or self.is_collective or self.screen else run


class Op:
    """A tracked op: one that is held, or was, or is running outside the engine."""

    __slots__ = (
        "args",
        "asked",
        "buffers",
        "cancellation",
        "failure",
        "followers",
        "id",
        "lacking",
        "phases",
        "polled",
        "screened",
        "screening",
        "site",
        "started",
        "step",
        "unresolved",
        "values",
    )

    def __init__(self, op_id: int, step: Step, buffers: Sequence[int], args: Any, externals: int, site: str):
        self.id = op_id
        self.step = step
        self.buffers = buffers
        self.args = args
        self.site = site
        self.values: list[Any] = [None] * externals
        self.unresolved = set(range(externals))
        self.lacking = externals
        """External dependencies, phases not yet come, unfinished ops that it follows, kernels, a verdict."""
        self.failure: Failure | None = None
        """The earliest failure among the dependencies met so far."""
        self.followers: list[Op] = []
        self.phases: list[Phase] = []
        self.cancellation: Failure | None = None
        """One that came after it had started, which a replay heeds between iterations."""
        self.asked = False
        self.polled = False
        self.screening = self.screened = False
        """Whether its step's `screen` has been started and has no verdict yet, and whether it has one."""
        self.started = False

    @property
    def collective(self) -> int:
        """The id of the one that it is a rank of."""
        number: int = self.args[0]
        return number

    def claims(self) -> dict[int, int]:
        """How it uses each buffer, with operands that share one merged."""
        claims: dict[int, int] = {}
        for buffer, access in zip(self.buffers, self.step.access, strict=True):
            claims[buffer] = claims.get(buffer, 0) | access
        return {
            buffer: READ | WRITE if mode == READ | WRITE | COVER else mode for buffer, mode in claims.items()
        }


class Phase:
    """One writer of a buffer, or any number of its readers."""

    __slots__ = ("buffer", "doom", "failure", "mode", "next", "ops")

    def __init__(self, buffer: int, mode: int, doom: Failure | None) -> None:
        self.buffer = buffer
        self.mode = mode
        self.ops: dict[int, Op] = {}
        self.next: Phase | None = None
        self.failure: Failure | None = None
        """Its writer's failure, which poisons the buffer when the phase comes."""
        self.doom = doom
        """An urgent failure that is sure to be in the buffer after this phase."""
