"""A captured graph as it travels: the signature of a collective's rank, whose pattern is `replay`.

Its operands are the whole buffers that the worker's ops use, as bytes. The last is empty, and stands for what
the worker keeps from one replay to the next. Beside `members` and `rank`, its params are `forms` (packed
signatures), `sites`, `ops` (each a `Recorded`), `collectives`, how many of those the whole graph has, and
`direct`, whether its data may go from GPU to GPU.

Its args are the collective's id, the number of iterations, and None or an `Until`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tensorrelay_workers.protocol.collective import Wiring
from tensorrelay_workers.protocol.layout import Layout


class Recorded(NamedTuple):
    form: int
    site: int
    slots: Sequence[int]
    """For each of its operands, a position among the replay's."""
    args: Any
    """Its scalars. A collective's follow its number within the graph."""


class Until(NamedTuple):
    worker: int
    """The one that looks at it. The others get only this field."""
    slot: int = 0
    layout: Layout | None = None


class Hop(NamedTuple):
    """One message of an iteration, whose items go straight from or to host memory."""

    sends: bool
    peer: int
    number: int
    """Its collective's, within the graph."""
    step: int
    spans: Sequence[tuple[int, int, int]]
    """Each item's number, bytes and address."""
    offset: int = 0
    """In a template, that of its collective's id from the first."""
    places: Sequence[int] = ()
    """In a template, the block of each span, whose address then counts from the start of that."""


@dataclass(slots=True)
class Stretch:
    """A way through a replay's iterations. `iteration` and `at`, the next stage, move on as it is run."""

    collective: int
    iteration: int
    at: int
    end: int
    """The iteration before which it stops."""
    seconds: float = 0
    """After which it starts no other stage."""
    patience: float = 0
    """Seconds for which it waits for one message."""
    itemised: bool = False
    """Whether its time is to count for `take_seconds`."""
    computed: float = 0
    waited: float = 0
    """Seconds that the last run spent on kernels, and on receives."""
    stop: int = -1
    """A stage before which it stops."""


class Express(Protocol):
    """Runs an iteration's stages, messages included, without Python."""

    takes: Sequence[bool]
    """For each stage, whether it ever can."""

    def run(self, stretch: Stretch, wiring: Wiring | None) -> bytes:
        """Stops early before any stage that it cannot do now. Gives the notices that it read and left."""

    def move(self, addresses: Sequence[int]) -> None:
        """For a template: says where its blocks now are."""

    def rebind(self, stage: int, recorded: Any) -> bool:
        """For a template: gives a stage the arguments of another recording, unless more than those differ."""

    def take_seconds(self) -> list[float]:
        """What each stage's kernels have taken since it was last asked."""
