"""An error as data, so that it arrives whole whatever the original exception was."""

import contextlib
import pickle
import re
import sys
import traceback
from collections.abc import Collection
from dataclasses import dataclass
from types import TracebackType

from tensorrelay_workers.protocol.errors import (
    CompileError,
    Error,
    LinAlgError,
    OpCancelledError,
    OpError,
    OutOfMemoryError,
    UsageError,
    WorkerLostError,
)

MAX_TEXT = 1 << 16
MAX_CAUSE = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Failure:
    origin: int
    """The op that failed first; negative for the loss of a worker. The lowest is the earliest."""
    error: type[Error]
    message: str
    cause: bytes = b""
    """The original exception, pickled, where it could be."""
    others: Collection[int] = ()
    """The origins of further failures that the message reports."""

    @property
    def urgent(self) -> bool:
        """Whether its dependents fail at once, rather than waiting to learn their earliest failure."""
        return self.error in (OpCancelledError, WorkerLostError)

    def exception(self) -> Error:
        error = self.error(self.message)
        # The original's class may not exist here. The message already says all that it would.
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(self.cause) if self.cause else None
        return error

    @classmethod
    def cancelled(cls, op_id: int, site: str, why: str = "was cancelled") -> "Failure":
        return cls(op_id, OpCancelledError, f"{site} {why}")

    @classmethod
    def of(cls, error: BaseException, op_id: int, site: str, *, foreign: bool = False) -> "Failure":
        """`foreign` says that the error came out of an ObjectRef, which always counts as an OpError."""
        where = f"\n  in {site}"
        if isinstance(error, CompileError | OutOfMemoryError | LinAlgError) and not foreign:
            return cls(op_id, type(error), _clip(str(error)) + where)
        summary = _clip("".join(traceback.format_exception_only(error)).strip())
        if foreign:
            message = f"an ObjectRef that the op needs failed{where}\n\n{_COLOUR.sub('', summary)}"
            # Ray wraps what a task raised.
            return cls(op_id, OpError, message, _pickled(getattr(error, "cause", error)))
        frames = _users_part(error)
        if isinstance(error, UsageError) and frames is None:
            # Such as a missing file, where no code is at fault.
            return cls(op_id, OpError, _clip(str(error)) + where, _pickled(error))
        lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
        remote = _clip("".join(lines).rstrip())
        full = isinstance(error, MemoryError) or type(error).__name__ in _OUT_OF_ROOM
        message = f"{summary}{where}\n\nRemote traceback:\n{remote}"
        return cls(op_id, OutOfMemoryError if full else OpError, message, _pickled(error))


# PyTorch's and Ray's, matched by name so that neither is imported.
_OUT_OF_ROOM = ("OutOfMemoryError", "ObjectStoreFullError", "OutOfDiskError")


def earliest(first: Failure | None, second: Failure) -> Failure:
    return first if first is not None and first.origin <= second.origin else second


def _users_part(error: BaseException) -> TracebackType | None:
    """The traceback from the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("tensorrelay_workers."):
        frames = frames.tb_next
    return frames


def _clip(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    return (
        f"{text[: MAX_TEXT // 2]}\n[{len(text) - MAX_TEXT:,} characters left out]\n{text[-MAX_TEXT // 2 :]}"
    )


def _pickled(error: BaseException) -> bytes:
    try:
        # Ray's pickler also carries a class that was defined in the user's script.
        data: bytes = sys.modules.get("ray.cloudpickle", pickle).dumps(error)
    except Exception:
        return b""
    return data if len(data) <= MAX_CAUSE else b""
