"""Failures that nobody has seen yet. Each counts once, however many ops it took with it."""

import dataclasses
import itertools
import logging
import weakref

from tensorrelay_workers.protocol.errors import OpCancelledError, OpError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.ids import IdSet

logger = logging.getLogger("tensorrelay")

_LISTED = 10
_KEPT = 1 + _LISTED


class Unseen:
    """Keeps the earliest few whole. Of any other it keeps one bit, which keeps the count exact."""

    def __init__(self) -> None:
        self._origins = IdSet()
        self._kept: dict[int, Failure] = {}
        self._details: weakref.WeakValueDictionary[int, Failure] = weakref.WeakValueDictionary()
        """Those that are kept, and those that a token still holds."""
        self._losses = IdSet()

    def record(self, op_id: int, failure: Failure) -> bool:
        """Says whether it counts as a new failure."""
        origin = failure.origin
        if origin < 0 and origin not in self._losses:
            self._losses.add(origin)
        elif origin != op_id or failure.error is OpCancelledError:
            if origin in self._origins:
                self._details.setdefault(origin, failure)
            return False
        self._origins.add(origin)
        self._kept[origin] = self._details[origin] = failure
        if len(self._kept) > _KEPT:
            del self._kept[max(self._kept)]
        return True

    def see(self, failure: Failure) -> bool:
        """Says whether it was news."""
        return sum(map(self._forget, itertools.chain([failure.origin], failure.others))) > 0

    def before(self, op_id: int) -> Failure | None:
        """The earliest whose details are known, with the rest named or counted at the end of its message."""
        origins = self._origins.below(op_id)
        if not origins:
            return None
        known = (failure for origin, failure in sorted(self._details.items()) if origin in origins)
        first, *listed = list(itertools.islice(known, _KEPT)) or [_lost_details(next(iter(origins)))]
        origins.discard(first.origin)
        lines = [first.message]
        if origins:
            lines.append(f"\n{len(origins):,} more failed unseen{':' if listed else '.'}")
            lines += ("- " + " ".join(other.message.partition("\n\n")[0].split()) for other in listed)
        return dataclasses.replace(first, message="\n".join(lines), others=origins or ())

    def _forget(self, origin: int) -> bool:
        if origin not in self._origins:
            return False
        self._origins.discard(origin)
        self._kept.pop(origin, None)
        self._details.pop(origin, None)
        return True


def _lost_details(origin: int) -> Failure:
    return Failure(
        origin,
        OpError,
        f"an op failed and nobody saw it. Its error was not kept, as {_KEPT} earlier ones were unseen "
        "at the time. Keep the ops' tokens, or synchronize more often, to see each error",
    )


def log(failure: Failure, why: str) -> None:
    if failure.error is not OpCancelledError:
        logger.error("%s: %s: %s", why, failure.error.__name__, failure.message)
