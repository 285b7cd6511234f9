"""Fails a user's function that changes one copy of a replicated tensor without listing it in `writes`.

Such a write cannot be prevented, and the other copies would never learn of it. So a checksum of each operand
with the role `replica` is taken on the device, before the function and after it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorrelay_workers.backends.base import Block, Launch, Plan
from tensorrelay_workers.backends.reduction import checksum
from tensorrelay_workers.backends.staging import joined
from tensorrelay_workers.engine.op import Run, UnlistedWriteError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import Signature
from tensorrelay_workers.runtime.store import Store


def is_guarded(signature: Signature) -> bool:
    return any(operand.role == "replica" for operand in signature.operands)


def guard(store: Store, signature: Signature, call: Run) -> tuple[Plan, Callable[[Any], Run]]:
    """The plan of the checksums, and what makes a `Run` of that plan once it is bound."""
    backend = store.backend
    watched = [at for at, operand in enumerate(signature.operands) if operand.role == "replica"]
    sums = Layout.dense("uint64", (len(watched),))
    plans = [
        backend.prepare(checksum(signature.operands[at].layout, Layout("uint64", (), (), number, sums.size)))
        for number, at in enumerate(watched)
    ]

    def taken(launches: Sequence[Launch], buffers: Sequence[int], out: Block) -> list[int]:
        for launch, buffer in zip(launches, buffers, strict=True):
            launch((store.blocks[buffer], out), ())
        host = backend.download(out, sums)
        backend.fence()()
        return [*map(int, host)]

    def run(launches: Sequence[Launch], buffers: Sequence[int], args: Any, gates: Sequence[Any]) -> Any:
        copies = [buffers[at] for at in watched]
        with backend.scratch(sums.nbytes) as out:
            before = taken(launches, copies, out)
            try:
                return call(buffers, args, gates)
            finally:
                after = taken(launches, copies, out)
                if altered := [
                    copy for copy, old, new in zip(copies, before, after, strict=True) if old != new
                ]:
                    raise UnlistedWriteError(
                        "the function changed one copy of a replicated tensor, which `writes` does not list. "
                        "List it there and make the same change to every shard, or give the function a copy",
                        altered,
                    )

    together: Any = lambda *launches: launches  # noqa: E731
    return joined(plans, together), lambda launches: partial(run, launches)
