"""Submits one op on each of several workers, as the parts of one collective."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay._core.driver import Driver
from tensorrelay._core.group import Group
from tensorrelay._core.handle import Handle
from tensorrelay._core.site import op_of
from tensorrelay._core.token import Token


class Part(NamedTuple):
    signature: bytes
    handles: Sequence[Handle]
    writes: Sequence[Handle]
    args: tuple[Any, ...] = ()
    """What follows the collective's id."""


def submit(
    driver: Driver, site: str, parts: Sequence[Part], after: Any, weight: int = 1, *, metered: bool = False
) -> Token[Any]:
    members = [part.handles[0].worker for part in parts]
    after = driver.dependencies(site, after)
    for part in parts:
        for handle in part.writes:
            handle._refuse_if_element(op_of(site))
    with driver.lock, driver.turn(site, *(handle for part in parts for handle in part.handles)):
        if (capture := driver.capture()) is not None:
            number, capture.collectives = capture.collectives, capture.collectives + 1
            for part in parts:
                driver.submit(site, None, part.signature, part.handles, part.writes, number)
            return capture.follow(site, after)

        # As none goes ahead without the others, one part can wait for all: if possible, without the driver.
        waits: dict[int, list[Any]] = {worker: [] for worker in members}
        for item in after:
            lane = item._lane if isinstance(item, Token) else None
            waits[lane.index if lane is not None and lane.index in waits else members[0]].append(item)
        token: Token[Any] = driver.token(site)
        tokens = []
        for worker, (signature, handles, writes, args) in zip(members, parts, strict=True):
            lane = driver.lanes[worker]
            # No part may leave before all are queued, or Ctrl-C could be too late to withdraw it.
            lane.lockstep = False
            driver.crew.introduce(lane)
            operands = (
                worker,
                signature,
                handles,
                writes,
                (token._id, *args),
                waits[worker],
                (None,) * metered,
            )
            tokens.append(driver.submit(site, *operands, weight=weight, may_wait=False))
        Group(driver, token, tokens)
    return token
