"""The handle to a tensor that spans workers."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensorrelay import _arrays, _sharded
from tensorrelay._core import replicas
from tensorrelay._core.driver import Driver
from tensorrelay._core.operators import Operators
from tensorrelay._core.site import here
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import joins
from tensorrelay._sharded.split import Split
from tensorrelay_workers.protocol.errors import UsageError

# The ops are written in terms of this class, so they are looked up when they are called.
from tensorrelay_workers.protocol.layout import resized

if TYPE_CHECKING:
    import tensorrelay._arrays.manipulation
    import tensorrelay._sharded.keys
    import tensorrelay._sharded.placing  # noqa: F401
    from tensorrelay._sharded.halo import Margins


class ShardedTensor(Operators):
    """One `DenseTensor` on each of several workers: consecutive parts along an axis, or equal copies.

    `Executor.shard`, `replicate` and `from_shards` make one.
    """

    __slots__ = ("__weakref__", "_axis", "_margins", "_shape", "_shards", "_slack", "_split")

    def __init__(
        self,
        shards: Sequence[DenseTensor],
        axis: int | None,
        margins: "Margins | None" = None,
        slack: int = 0,
    ) -> None:
        """Internal. `slack` is the width of the halo that it has or was computed from: see `line_up`."""
        self._slack: int = margins.halo.width if margins else slack
        self._shards, self._axis, self._margins = tuple(shards), axis, margins
        workers, shape = tuple([shard._buffer.lane.index for shard in shards]), shards[0].shape
        if axis is None:
            self._split, self._shape = Split(workers), shape
        else:
            self._split = Split.of(workers, [shard.shape[axis] for shard in shards])
            self._shape = resized(shape, axis, self._split.bounds[-1])

    @property
    def shards(self) -> tuple[DenseTensor, ...]:
        """In order along `axis`. They share its memory."""
        if self._axis is None:
            with self._driver.lock:
                replicas.expose(self._shards)
        return self._shards

    @property
    def axis(self) -> int | None:
        """The axis that is split, or None if every shard is the whole tensor."""
        return self._axis

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._shards[0].dtype

    @property
    def token(self) -> Token[None]:
        """Joins the latest write submitted to each shard."""
        tokens = self._driver.as_one((), lambda: [shard.token for shard in self._shards])
        return joins.together(self._driver, here("token"), tokens)

    @property
    def T(self) -> Any:
        """A view with the axes reversed."""
        return _arrays.manipulation.permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Any:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise UsageError(f"mT: needs two dimensions, got shape {self.shape}")
        return _arrays.manipulation.permute_dims(self, (*range(self.ndim - 2), -1, -2))

    def reshape(self, *shape: Any) -> Any:
        """A view. It is a UsageError if that would need a copy."""
        return _arrays.manipulation.reshape(self, shape[0] if len(shape) == 1 else shape, copy=False)

    def copy(self) -> "ShardedTensor":
        """A copy with the same split and halo."""
        return _sharded.placing.copy(here("copy"), self)

    def to(self, worker: int) -> DenseTensor:
        """A copy of the whole tensor on one worker."""
        return _sharded.placing.gather(here("to"), self, worker)

    def reshard(
        self, axis: int | None = None, *, like: "ShardedTensor | None" = None, halo: int = 0
    ) -> "ShardedTensor":
        """A copy that is split evenly along `axis` over all workers, or with None replicated on them.

        `like` gives the workers and the bounds instead. With a `halo`, each shard has room for that many of
        its neighbours' positions, so that slices shifted by up to as much can be combined.
        """
        return _sharded.placing.reshard(here("reshard"), self, axis, like, halo)

    def __getitem__(self, key: Any) -> Any:
        return _sharded.keys.getitem(here("indexing"), self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _sharded.keys.setitem(here("assignment"), self, key, value)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        states = sorted({shard._state() for shard in self._shards})
        if self._axis is None:
            where = f"replicated on workers {_listed(self._split.workers)}"
        else:
            lengths = _listed([stop - start for start, stop in self._split.spans])
            where = f"split along axis {self._axis} as {lengths} on workers {_listed(self._split.workers)}"
        return f"<ShardedTensor {self.dtype} {self._shape} {where}: {', '.join(states)}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError(f"{self!r} does not pickle. Pass one of its .shards to ex.call, or read it")

    @property
    def _driver(self) -> Driver:
        return self._shards[0]._buffer.driver

    @property
    def _is_element(self) -> bool:
        return self._shards[0]._is_element

    def _on(self, worker: int) -> DenseTensor | None:
        workers = self._split.workers
        return self._shards[workers.index(worker)] if worker in workers else None


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 8 else [*numbers[:4], "…", numbers[-1]]))
