"""Checks the indices of a gather or a scatter on a device that the host should not wait for.

The device finds each index's least and greatest value, and the host judges those once a fence has passed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.library.indexing import require_index
from tensorrelay_workers.backends.staging import joined
from tensorrelay_workers.protocol.fused import INPUT, Node
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature

FIRST_INDEX = 2
"""The position among the op's operands."""
_PAIR_BYTES = 16

Start = Callable[[Sequence[Block]], Callable[[], None]]
"""Takes the indices' blocks. Gives a function that runs as a fence's does, and raises for a bad index."""


def is_needed(signature: Signature) -> bool:
    return any(label is not None for label in signature.params.get("labels", ()))


def trusting(signature: Signature) -> Signature:
    """The same op, for indices that have been checked."""
    return signature._replace(params=signature.params | {"labels": [None] * len(signature.params["labels"])})


def beside(
    backend: Backend, signature: Signature, plan: Plan, join: Callable[[Start, Launch], Launch]
) -> Plan:
    """The plan with the check's kernels too. `join` gets what starts the check, and the plan's own launch."""
    table, _, *indices = (operand.layout for operand in signature.operands)
    labels, sizes = signature.params["labels"], table.shape[signature.params["axis"] :]
    checked = [at for at, label in enumerate(labels) if label is not None and indices[at].size]
    nbytes, pairs, searches = _PAIR_BYTES * len(checked), list[Layout](), list[Plan]()
    for number, index in enumerate(indices[at] for at in checked):
        offset = _PAIR_BYTES * number // index.itemsize
        pairs.append(pair := Layout(index.dtype, (2,), (1,), offset, nbytes // index.itemsize))
        searches += (backend.prepare(_search(op, index, pair, at)) for at, op in enumerate(("min", "max")))

    def bind(launch: Launch, *search: Launch) -> Launch:
        def start(blocks: Sequence[Block]) -> Callable[[], None]:
            with backend.scratch(nbytes) as extremes:
                for number, each in enumerate(search):
                    each((blocks[checked[number // 2]], extremes), ())
                found: list[Any] = [backend.download(extremes, pair) for pair in pairs]
            wait = backend.fence()

            def judge() -> None:
                wait()
                for at, values in zip(checked, found, strict=True):
                    for value in values.tolist():
                        require_index(value, sizes[at], labels[at])

            return judge

        return join(start, launch)

    return joined([plan, *searches], bind)._replace(recordable=False)


def _search(op: str, index: Layout, pair: Layout, at: int) -> Signature:
    shape = tuple(extent if step else 1 for extent, step in zip(index.shape, index.strides, strict=True))
    answer = pair._replace(shape=(), strides=(), offset=pair.offset + at)
    operands = Operand("input", READ, 0, index._replace(shape=shape)), Operand("output", WRITE, 1, answer)
    return Signature(
        "reduce", operands, {"nodes": (Node(INPUT, index.dtype),), "op": op, "reduced": len(shape)}
    )
