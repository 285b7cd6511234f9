"""What an executor says about itself."""

from dataclasses import dataclass

from tensorrelay_workers.protocol.tally import Tally


@dataclass(frozen=True)
class WorkerInfo:
    index: int
    device: str
    """`cpu` or `cuda`."""
    node: str
    """Ray's id for its node."""
    pid: int


@dataclass(frozen=True)
class Stats(Tally):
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
    """On the device."""
    sent_bytes: int
    """Tensor data sent to other workers."""
    spilled_bytes: int
    """Tensor data moved off the device to make room."""
    workers: tuple["Stats", ...] = ()
    """The same for each worker."""
