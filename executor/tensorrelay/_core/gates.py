"""Every dependency that leaves a worker is a gate on the waiting op.

A peer's mail may open it first, but the driver does if the other token fails. So a worker never waits on a
peer that is dead.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorrelay._core import explain
from tensorrelay._core.lane import Lane
from tensorrelay._core.token import Token
from tensorrelay_workers.protocol.payload import Holds, Payload, Stored
from tensorrelay_workers.protocol.signature import Signature

if TYPE_CHECKING:
    from tensorrelay._core.driver import Driver

_SIGNAL = Signature("send", (), {}).pack()

Gate: TypeAlias = "Token[Any] | Payload | None"
"""A token whose result the op needs, a payload, or None for a gate that the caller opens."""


def sort_out(after: list[Any], lane: Lane) -> tuple[list[int], list[Gate]]:
    """Splits dependencies into ops that the worker can follow by itself, and gates."""
    follows: list[int] = []
    signals: list[Gate] = []
    for item in after:
        if not isinstance(item, Token):
            signals.append(Stored(item, Holds.SIGNAL))
        elif not item._done and item._lane is lane:
            follows.append(item._id)
        elif not item._done or item._failure:
            signals.append(item)
    return follows, signals


def connect(driver: "Driver", token: Token[Any], gates: Sequence[Gate], signals: Sequence[Gate]) -> None:
    def relay(number: int, source: Token[Any]) -> None:
        result = (source._payload or source._fetched) if number < len(gates) else None
        driver.open(token, number, source._failure or result)

    token._sources = [*map(explain.label, (*gates, *signals))]
    for number, source in enumerate((*gates, *signals)):
        if isinstance(source, Token):
            driver.listen(source, partial(relay, number))
            if number < len(gates) or not _signal(driver, source, token, number):
                driver.hurry(source, spare_a_call=False)
        elif source is not None:
            driver.open(token, number, source)
            if isinstance(source, Stored) and source.holds is not Holds.PARCEL:
                driver.waits_outside(token, on_ref=True)


def _signal(driver: "Driver", source: Token[Any], token: Token[Any], gate: int) -> bool:
    """Has the worker of one op open a gate of another's, if it can."""
    lane, target = source._lane, token._lane
    if source._done or token._done or lane is None or target is None or target.peer is None:
        return False
    driver.crew.connect(lane, target)
    form, line = lane.name(_SIGNAL, token._site)
    args = (target.index, target.origin, token._id, gate)
    token._behind = (*token._behind, source)
    driver.append(lane, lane.pack((form, (), args, (source._id,), 0, line)), token._site, 1)
    return True
