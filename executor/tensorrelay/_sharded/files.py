"""A tensor from a file, of which each worker reads its own part."""

import os
from functools import partial
from typing import Any

from tensorrelay._core.driver import Driver
from tensorrelay._core.site import op_of
from tensorrelay._ops import files
from tensorrelay._sharded import placing
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.files import headers, tensors
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.signature import WRITE


def load(driver: Driver, site: str, path: str | os.PathLike[str], axis: Any, halo: Any = 0) -> ShardedTensor:
    """With no axis it is replicated."""
    op = op_of(site)
    try:
        file = headers.find(path)
    except UsageError as error:
        raise UsageError(f"{op}: {error}") from error.__cause__
    shape, dtype = file.header.shape, file.header.dtype.name
    if dtype not in DTYPES:
        raise UsageError(f"{op}: {file.label}: holds {dtype}, and a tensor is one of {', '.join(DTYPES)}")
    out = placing.blank(driver, site, dtype, shape, *placing.spread(driver, op, shape, axis), halo)
    with driver.lock, driver.turn(site, *out._shards):
        tokens = [
            files.submit(site, shard, WRITE, partial(tensors.load, file, corner))
            for shard, corner in zip(out._shards, corners(out), strict=True)
        ]
        files.when_ended(driver, tokens, partial(files.absorb, driver, tokens))
    return out


def corners(x: ShardedTensor) -> list[Shape]:
    """Where each shard starts in the whole."""
    starts = [0] * len(x._shards) if x.axis is None else x._split.bounds[:-1]
    return [tuple(start * (axis == x.axis) for axis in range(len(x.shape))) for start in starts]
