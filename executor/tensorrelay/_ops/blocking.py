"""Waiting for the few numbers on which a result's shape depends."""

from typing import Any

from numpy.typing import NDArray

from tensorrelay._client.token import on_event_loop
from tensorrelay._ops import transfer
from tensorrelay._ops.bind import warn
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.stream import Stream

_SUBJECT = "a blocked loop"


def is_first_on_a_loop(stream: Stream) -> bool:
    """Whether a call that is about to block has to warn, which happens once for each executor."""
    if not on_event_loop() or _SUBJECT in stream.warned:
        return False
    stream.warned.add(_SUBJECT)
    return True


def refuse_in_capture(site: str, x: Tensor) -> None:
    x._stream.refuse_in_capture(
        site,
        "the shape of its result depends on the values, which may change from replay to replay. "
        "Keep the shape, as tr.where(mask, x, other) does",
    )


def read(site: str, x: Tensor) -> NDArray[Any]:
    refuse_in_capture(site, x)
    if is_first_on_a_loop(x._stream):
        message = (
            "the shape of its result depends on the values, so it blocks the event loop. Call it in a thread"
        )
        warn(site, message, RuntimeWarning)
    return transfer.read(x._stream, site, x).result()
