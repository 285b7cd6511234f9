"""What an executor asks of the cache, and what that comes to on each node."""

import os
from pathlib import Path
from typing import NamedTuple

import platformdirs

from tensorrelay_workers.cache.disk import DEFAULT_LIMIT, Disk
from tensorrelay_workers.protocol.errors import UsageError

FOLDER = "TENSORRELAY_CACHE_DIR"
LIMIT = "TENSORRELAY_CACHE_MAX_BYTES"
ALLOW_COMPILE = "TENSORRELAY_ALLOW_COMPILE"


class CacheSettings(NamedTuple):
    """An argument comes first, then the variable as the node has it, then as the driver has it.

    On the driver's own node, the driver's variable comes before the node's.
    """

    cache_dir: str | None
    """Executors share kernels through the cluster if and only if this is the same."""
    allow_compile: bool | None
    variables: tuple[tuple[str, str], ...]
    """As the driver has them."""
    driver_node: str | None = None

    @classmethod
    def here(cls, cache_dir: object = None, allow_compile: object = None) -> "CacheSettings":
        """The settings of this process. Raises UsageError if an argument or a variable is malformed."""
        if not isinstance(allow_compile, bool | None):
            raise UsageError(f"Executor: allow_compile must be True or False, got {allow_compile!r:.80}")
        variables = {
            name: os.environ[name] for name in (FOLDER, LIMIT, ALLOW_COMPILE) if os.environ.get(name)
        }
        if FOLDER in variables:
            variables[FOLDER] = _absolute(variables[FOLDER])
        folder = None if cache_dir is None or cache_dir == "" else _absolute(cache_dir)
        settings = cls(folder, allow_compile, tuple(variables.items()))
        settings.disk()
        settings.may_compile()
        return settings

    def disk(self, node: str | None = None) -> Disk:
        """`node` is the one that this process is on."""
        folder = self.cache_dir or self._variable(FOLDER, node) or platformdirs.user_cache_dir("tensorrelay")
        limit = self._variable(LIMIT, node) or str(DEFAULT_LIMIT)
        if not (limit.isdecimal() and len(limit) < 20 and int(limit)):
            raise UsageError(f"{LIMIT} must be a whole number of bytes, at least 1, got {limit!r:.80}")
        return Disk(Path(_absolute(folder), "kernels"), int(limit))

    def may_compile(self, node: str | None = None) -> bool:
        if self.allow_compile is not None:
            return self.allow_compile
        value = self._variable(ALLOW_COMPILE, node) or "1"
        if value not in ("0", "1"):
            raise UsageError(f"{ALLOW_COMPILE} must be 0 or 1, got {value!r:.80}")
        return value == "1"

    def _variable(self, name: str, node: str | None) -> str | None:
        drivers, own = dict(self.variables).get(name), os.environ.get(name)
        return (drivers or own) if node == self.driver_node else (own or drivers)


def _absolute(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in (text := os.fsdecode(path)):
        raise UsageError(f"Executor: cache_dir must be a path, got {path!r:.80}")
    return os.path.abspath(os.path.expanduser(text))
