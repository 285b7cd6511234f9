"""The executor's methods that span workers: sharding, collectives and checkpoints."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from tensorrelay._api import conversion
from tensorrelay._api.methods.family import Family
from tensorrelay._api.sparse import SparseMatrix
from tensorrelay._api.tensor import DenseTensor, ShardedTensor
from tensorrelay._client.token import Token
from tensorrelay._ir.site import here
from tensorrelay._ops import (
    checkpoint,
    checks,
    collectives,
    mapping,
    placing,
    sparse_formats,
    writing,
)
from tensorrelay_workers.protocol.errors import UsageError

_BY_ROWS = "a sparse matrix is split by rows, with no halo. Use ex.shard(matrix)"


class Distributing(Family):
    def shard(self, data: Any, axis: int = 0, *, halo: int = 0, copy: bool = True) -> Any:
        """Splits an array, a tensor, stored data or a SciPy matrix evenly over the workers.

        Of files, Zarr arrays, HDF5 datasets, Ray Datasets and ObjectRefs, each worker reads only its part.
        See `ShardedTensor.reshard` for `halo`.
        With `copy=False` an array is lent until the tensor's token is done, and the call does not block.
        """
        axis = checks.integer("shard", "axis", axis)
        if sparse_formats.is_scipy(data):
            if axis != 0 or halo:
                raise UsageError(f"shard: {_BY_ROWS}")
            return SparseMatrix(self._stream, here("shard"), data, None, ())
        return placing.shard(self._stream, here("shard"), data, axis, halo, copy)

    def replicate(self, data: Any, *, copy: bool = True) -> ShardedTensor:
        """Puts a copy of an array, a tensor or stored data on every worker. `copy` is as for `shard`."""
        if sparse_formats.is_scipy(data):
            raise UsageError(f"replicate: {_BY_ROWS}")
        return cast(ShardedTensor, placing.shard(self._stream, here("replicate"), data, None, 0, copy))

    def from_shards(self, parts: Sequence[DenseTensor], axis: int | None = 0) -> ShardedTensor:
        """Tensors on different workers, seen as one without a copy. With `axis=None` they must be equal."""
        whole = cast(ShardedTensor, placing.from_shards(self._stream, here("from_shards"), parts, axis))
        whole._shards = tuple(parts)
        return whole

    def map_shards(self, fn: Callable[..., Any], *args: Any, shape: Any = None, dtype: Any = None) -> Any:
        """Runs `fn` on each worker's part of the split tensors among `args`, and joins what it returns.

        Other tensors and arguments arrive whole. With the `shape` of the whole result the call does not
        block. Without it, it waits for `fn`, whose results may then have any lengths.
        """
        if shape is None:
            conversion.warn_of_blocking(self._stream, "map_shards() without shape=", "one with it", 3)
        return mapping.map_shards(self._stream, here("map_shards"), fn, args, shape, dtype)

    def all_reduce(self, tensors: Sequence[DenseTensor], op: str = "sum", *, after: Any = ()) -> Token[None]:
        """Combines tensors, one a worker, elementwise and in place. All end with the same bits.

        `op` is "sum", "prod", "min" or "max", or for bool tensors "any" or "all".
        """
        return collectives.all_reduce(self._stream, here("all_reduce"), tensors, op, after)

    def broadcast(self, tensors: Sequence[DenseTensor], root: int = 0, *, after: Any = ()) -> Token[None]:
        """Copies `tensors[root]` to the others, which are one a worker."""
        return collectives.broadcast(self._stream, here("broadcast"), tensors, root, after)

    def all_gather(
        self, outputs: Sequence[DenseTensor], inputs: Sequence[DenseTensor], axis: int = 0, *, after: Any = ()
    ) -> Token[None]:
        """Fills each output with the inputs, one a worker, joined along an axis."""
        return collectives.all_gather(self._stream, here("all_gather"), outputs, inputs, axis, after)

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
        return collectives.reduce_scatter(self._stream, site, outputs, inputs, op, axis, after)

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
        return collectives.all_to_all(self._stream, here("all_to_all"), outputs, inputs, after)

    def write(self, path: str | os.PathLike[str], tensor: Any, *, after: Any = ()) -> Token[None]:
        """Replaces a `.npy` file or a `.zarr` array with the tensor as it is now. The workers write it."""
        return writing.write(self._stream, here("write"), path, tensor, after)

    def save(
        self, path: str | os.PathLike[str], tensors: Mapping[str, Any], *, after: Any = ()
    ) -> Token[None]:
        """Replaces the checkpoint in the folder `path`, atomically, with the tensors as they are now."""
        return checkpoint.save(self._stream, here("save"), path, tensors, after)

    def restore(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """The tensors of a checkpoint, spread over this executor's workers.

        If there is none, the UsageError is also a FileNotFoundError.
        """
        return checkpoint.restore(self._stream, here("restore"), path)
