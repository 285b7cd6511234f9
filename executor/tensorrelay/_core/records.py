"""What an executor says about itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class WorkerInfo:
    index: int
    device: str
    """`cpu` or `cuda`."""
    node: str
    """Ray's id for its node."""
    pid: int


@dataclass(frozen=True)
class Stats(Mapping[str, Any]):
    """Counters, by attribute or by key. A replacement worker counts from zero."""

    launches: int
    """Compute ops run."""
    compiles: int
    cache_hits: int
    """Kernels loaded from the disk or from another worker instead of compiled."""
    cache_faults: int
    """Times that the kernel cache failed: a bad entry, an unusable folder, a lost actor or compile."""
    live_tensors: int
    """Buffers; views share one."""
    live_bytes: int
    workers: tuple["Stats", ...] = ()
    """The same for each worker."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))
