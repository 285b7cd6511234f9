"""Picks the array that FILE:NAME means, and never guesses."""

import difflib
from collections.abc import Collection

from tensorrelay_workers.protocol.errors import UsageError

_SHOWN = 6


def choose(names: Collection[str], name: str | None, path: str, kind: str = "array") -> str:
    if not names:
        raise UsageError(f"{path}: holds no {kind}s")
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is not None and name in names:
        return name
    if name is None:
        raise UsageError(f"{path}: holds {len(names)} {kind}s; pick one as {path}:NAME from {listed(names)}")
    close = difflib.get_close_matches(name, names, n=1)
    remedy = f"Did you mean {close[0]!r}?" if close else f"It holds {listed(names)}"
    raise UsageError(f"{path}: has no {kind} named {name!r}. {remedy}")


def listed(names: Collection[str]) -> str:
    return ", ".join(list(names)[:_SHOWN]) + (
        f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    )


def require_none(name: str | None, path: str, kind: str) -> None:
    if name is not None:
        raise UsageError(f"{path}: {kind} holds one unnamed array; leave out ':{name}'")
