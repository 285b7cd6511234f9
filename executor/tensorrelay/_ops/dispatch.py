"""Sends a built-in op through the registry."""

import functools

from tensorrelay._core.kernels import Code
from tensorrelay._core.tensor import DenseTensor
from tensorrelay_workers.protocol.signature import Signature


def routed(op: str, name: str, tensor: DenseTensor, signature: bytes) -> bytes:
    """The signature, with the source of a user's kernel if that is the best for the tensor where it lives."""
    buffer = tensor._buffer
    device = buffer.driver.crew.infos[buffer.lane.index].device
    code = buffer.driver.kernels._choose(op, name, tensor._layout.dtype, device).code
    return signature if code is None else _carrying(signature, code)


@functools.lru_cache(512)
def _carrying(packed: bytes, code: Code) -> bytes:
    signature = Signature.unpack(packed)
    return signature._replace(params=signature.params | code.params()).pack()
