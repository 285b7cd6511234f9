"""A gather or a scatter on a GPU, which is held while its indices are checked, so that other ops pass it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorrelay_workers.backends import index_check
from tensorrelay_workers.backends.base import Launch
from tensorrelay_workers.backends.index_check import FIRST_INDEX
from tensorrelay_workers.engine.op import Job, Step
from tensorrelay_workers.memory.store import Shifted, Store, shifting
from tensorrelay_workers.protocol.signature import Signature
from tensorrelay_workers.runtime.ops import Ops
from tensorrelay_workers.runtime.ranks import Prepared


def prepare(store: Store, ops: Ops, signature: Signature, step: Step) -> Prepared:
    """It has no legs, since the player would launch it unchecked."""

    def join(start: index_check.Start, launch: Launch) -> Launch:
        def screen(buffers: Sequence[int], *_: Any) -> Job:
            # The output gets no memory yet, so that it recovers as zeros if the op fails.
            indices, shifts = (
                Shifted(buffers[FIRST_INDEX:]),
                buffers.shifts if isinstance(buffers, Shifted) else (),
            )
            indices.shifts = [(at - FIRST_INDEX, shift) for at, shift in shifts if at >= FIRST_INDEX]
            with store.holding(signature.operands[FIRST_INDEX:], indices) as blocks:
                return start(blocks)

        step.screen = shifting(step.windows, screen) if step.windows.shifts else screen
        return launch

    unchecked = store.backend.prepare(index_check.trusting(signature))
    plan = index_check.beside(store.backend, signature, unchecked, join)
    return Prepared(plan, partial(ops.launcher, signature), None)
