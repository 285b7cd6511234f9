"""The plan for `concat` on any device: a fused kernel for each part of the output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.staging import joined
from tensorrelay_workers.protocol.signature import Signature


class Part(NamedTuple):
    signature: Signature
    operands: Sequence[int]
    scalars: Sequence[int]
    """Both are positions among the op's."""


def parts_of(signature: Signature) -> list[Part]:
    return [Part(Signature.unpack(packed), *rest) for packed, *rest in signature.params["parts"]]


def prepare(backend: Backend, signature: Signature) -> Plan:
    parts = parts_of(signature)

    def join(*launches: Launch) -> Launch:
        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            for run, part in zip(launches, parts, strict=True):
                run([blocks[at] for at in part.operands], [scalars[at] for at in part.scalars])

        return launch

    return joined([backend.prepare(part.signature) for part in parts], join)
