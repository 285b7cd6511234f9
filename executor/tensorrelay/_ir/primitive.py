"""The unit of work: one kernel on each worker, and a rule that says how the work may be cut."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias, dataclass_transform

from tensorrelay._ir import strategy
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region

Use: TypeAlias = tuple[str, int, Region]
"""An operand of a kernel: its role, READ or WRITE or both, and where it lies."""
Outline: TypeAlias = tuple[str, Shape]
"""A dtype and a shape."""


class Kernel(NamedTuple):
    """What one worker runs. `protocol/signature.py` lists the kinds."""

    kind: str
    uses: Sequence[Use]
    params: dict[str, Any] = {}  # noqa: RUF012
    builtin: tuple[str, str, str] | None = None
    """If users may replace it: the op that errors name, and the kernel's name and dtype in the registry."""


class Rounding(enum.Enum):
    """What the last bits of a result depend on, beyond its inputs."""

    EXACT = enum.auto()
    BY_DEVICE = enum.auto()
    BY_RUN = enum.auto()
    """A GPU computes it in no fixed order."""


@dataclass_transform(eq_default=False, frozen_default=True)
class _Interned(type):
    """Makes a class a frozen dataclass whose equal instances are one object, which hashes by identity."""

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        dataclass(frozen=True, eq=False)(cls)  # type: ignore[arg-type]

    @functools.lru_cache(CACHED)  # noqa: B019
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)


class Primitive(metaclass=_Interned):
    """An op with its parameters, which are its fields. Only `lower` is required.

    Without a `rule`, every worker computes the whole result from whole operands. That is right on any
    placement, and a rule makes it fast.
    """

    copies: ClassVar[bool] = False
    """Whether the user asked to move data, so that any two placements may meet, with no warning."""
    streams: ClassVar[bool] = False
    """Whether an operand that is fetched a tile at a time does not count as gathered."""

    def lower(self, worker: int, *operands: Region) -> Kernel:
        """The kernel for these parts of the inputs and then of the outputs. It may raise UsageError."""
        raise NotImplementedError

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        """The results that it makes if it is given no outputs. It may raise UsageError."""
        return ()

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        """For an output of this shape."""
        return Rule.uncut(inputs, shape)

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        """Where a new result goes."""
        return strategy.choose(inputs, self.rule(inputs, shape), shape)

    def rounding(self, output: Spec) -> Rounding:
        return Rounding.EXACT
