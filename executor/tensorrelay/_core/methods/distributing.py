"""The executor's methods that span workers: sharding, collectives and checkpoints."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensorrelay._core.methods.family import Family
from tensorrelay._core.site import here
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import (
    checks,
    collectives,
)
from tensorrelay._sharded import placing
from tensorrelay._sharded.tensor import ShardedTensor


class Distributing(Family):
    def shard(self, data: Any, axis: int = 0, *, halo: int = 0, copy: bool = True) -> Any:
        """Splits an array, a tensor, a file or a SciPy matrix evenly over the workers.

        From a path, each worker reads only its part. See `ShardedTensor.reshard` for `halo`.
        With `copy=False` an array is lent until the tensor's token is done, and the call does not block.
        """
        axis = checks.integer("shard", "axis", axis)
        return placing.shard(self._driver, here("shard"), data, axis, halo, copy)

    def replicate(self, data: Any, *, copy: bool = True) -> ShardedTensor:
        """Puts a copy of an array, a tensor or a file on every worker. `copy` is as for `shard`."""
        copies: ShardedTensor = placing.shard(self._driver, here("replicate"), data, None, 0, copy)
        return copies

    def from_shards(self, parts: Sequence[DenseTensor], axis: int | None = 0) -> ShardedTensor:
        """Tensors on different workers, seen as one without a copy. With `axis=None` they must be equal."""
        return placing.from_shards(self._driver, here("from_shards"), parts, axis)

    def all_reduce(self, tensors: Sequence[DenseTensor], op: str = "sum", *, after: Any = ()) -> Token[None]:
        """Combines tensors, one a worker, elementwise and in place. All end with the same bits.

        `op` is "sum", "prod", "min" or "max", or for bool tensors "any" or "all".
        """
        return collectives.all_reduce(self._driver, here("all_reduce"), tensors, op, after)

    def broadcast(self, tensors: Sequence[DenseTensor], root: int = 0, *, after: Any = ()) -> Token[None]:
        """Copies `tensors[root]` to the others, which are one a worker."""
        return collectives.broadcast(self._driver, here("broadcast"), tensors, root, after)

    def all_gather(
        self, outputs: Sequence[DenseTensor], inputs: Sequence[DenseTensor], axis: int = 0, *, after: Any = ()
    ) -> Token[None]:
        """Fills each output with the inputs, one a worker, joined along an axis."""
        return collectives.all_gather(self._driver, here("all_gather"), outputs, inputs, axis, after)

    def reduce_scatter(
        self,
        outputs: Sequence[DenseTensor],
        inputs: Sequence[DenseTensor],
        op: str = "sum",
        axis: int = 0,
        *,
        after: Any = (),
    ) -> Token[None]:
        """Combines the inputs as `all_reduce` does. The outputs get its consecutive pieces along an axis."""
        site = here("reduce_scatter")
        return collectives.reduce_scatter(self._driver, site, outputs, inputs, op, axis, after)

    def all_to_all(
        self,
        outputs: Sequence[DenseTensor | Sequence[DenseTensor]],
        inputs: Sequence[DenseTensor | Sequence[DenseTensor]],
        *,
        after: Any = (),
    ) -> Token[None]:
        """`outputs[j][i]` gets `inputs[i][j]`.

        A worker's entry is a list of tensors, or a tensor whose first axis splits evenly among the workers.
        """
        return collectives.all_to_all(self._driver, here("all_to_all"), outputs, inputs, after)

    def save(
        self, path: str | os.PathLike[str], tensors: Mapping[str, Any], *, after: Any = ()
    ) -> Token[None]:
        """Replaces the checkpoint in the folder `path`, atomically, with the tensors as they are now."""
        from tensorrelay._sharded import checkpoint

        return checkpoint.save(self._driver, here("save"), path, tensors, after)

    def restore(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """The tensors of a checkpoint, spread over this executor's workers.

        If there is none, the UsageError is also a FileNotFoundError.
        """
        from tensorrelay._sharded import checkpoint

        return checkpoint.restore(self._driver, here("restore"), path)
