"""The two public classes of a tensor. They differ only in what they tell of its placement."""

from collections.abc import Sequence
from typing import cast

from tensorrelay._api.ndarray import Array
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, handle, memory, placing
from tensorrelay_workers.protocol.layout import Layout


class DenseTensor(Array):
    """A strided view of a buffer on one worker. `Executor.create_dn_tensor` makes one."""

    __slots__ = ()

    @property
    def worker(self) -> int:
        """The index of the worker that holds it."""
        return self._worker

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._spec.view.strides

    @property
    def descriptor(self) -> Layout:
        """Its `dtype` by name, `shape`, `strides`, and `offset` into its buffer, as one hashable record."""
        return self._spec.view

    def to(self, worker: int) -> "DenseTensor":
        """A C-ordered copy on that worker, even if it is this one."""
        return _moved(here("to"), self, worker)

    def __repr__(self) -> str:
        return f"<DenseTensor {self.dtype} {self.shape} on worker {self.worker}: {states(self)[0]}>"


class ShardedTensor(Array):
    """A tensor on several workers: consecutive parts along an axis, or equal copies.

    `Executor.shard`, `replicate` and `from_shards` make one.
    """

    __slots__ = ("_shards",)
    _shards: tuple[DenseTensor, ...]
    """Unset until they are asked for."""

    @property
    def shards(self) -> tuple[DenseTensor, ...]:
        """A `DenseTensor` for each worker, in order along `axis`. They share its memory."""
        with self._stream.lock:
            if not hasattr(self, "_shards"):
                self._shards = cast(tuple[DenseTensor, ...], placing.shards(self))
            return self._shards

    @property
    def axis(self) -> int | None:
        """The axis that is split, or None if every shard is the whole tensor."""
        return self._spec.placement.axis

    def to(self, worker: int) -> DenseTensor:
        """A copy of the whole tensor on one worker."""
        return _moved(here("to"), self, worker)

    def reshard(
        self, axis: int | None = None, *, like: "ShardedTensor | None" = None, halo: int = 0
    ) -> "ShardedTensor":
        """A copy that is split evenly along `axis` over all workers, or with None replicated on them.

        `like` gives the workers and the bounds instead. `halo` is a hint, which no op needs.
        """
        return cast(ShardedTensor, placing.reshard(here("reshard"), self, axis, like, halo))

    def __repr__(self) -> str:
        placement = self._spec.placement
        where = (
            "replicated"
            if self.axis is None
            else f"split along axis {self.axis} as {_listed(placement.lengths)}"
        )
        state = ", ".join(sorted(set(states(self))))
        workers = _listed(placement.workers)
        return f"<ShardedTensor {self.dtype} {self.shape} {where} on workers {workers}: {state}>"


Tensor = DenseTensor | ShardedTensor


def states(x: handle.Tensor) -> list[str]:
    """A word for how each worker's part stands."""
    buffer = x._buffer

    def state(worker: int) -> str:
        token = buffer.writer(worker)
        if x._ended:
            return "destroyed"
        if buffer.losses(1 << worker):
            return "lost"
        if buffer.on(worker).capture is not None:
            return "captured"
        if token is None or (staged is not None and staged.node.output is buffer):
            return "pending"
        return "queued" if not token._done else token._failure.error.__name__ if token._failure else "ready"

    with x._stream.lock:
        staged = x._stream.fusion.staged
        return [*map(state, x._spec.layouts)]


def _moved(site: str, x: handle.Tensor, worker: int) -> DenseTensor:
    return cast(DenseTensor, memory.copied(site, x, Placement.on(checks.worker(x._stream, "to", worker))))


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 8 else [*numbers[:4], "…", numbers[-1]]))
