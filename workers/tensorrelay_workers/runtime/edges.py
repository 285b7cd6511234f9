"""The two ends of a small edge between workers. The send's message resolves a dependency of the other op.

A send's args are that op's worker, its incarnation, its id and the dependency's number. With no operand
the edge is an `after=`. A receive's args are the sender's index. Failures do not go by message: the driver
brings them to the same op.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.engine.op import Run
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.payload import bytes_of
from tensorrelay_workers.protocol.signature import Signature
from tensorrelay_workers.runtime.mailbox import Mailbox
from tensorrelay_workers.runtime.store import Store


def _start(backend: Backend, layout: Layout) -> int | None:
    """A tensor's first byte in its block, if the host can copy it from there in one piece."""
    direct = not backend.asynchronous and layout.size and layout.is_contiguous
    return layout.byte_offset if direct else None


def _sender(signature: Signature, host: Host, store: Store, mailbox: Mailbox) -> Run:
    backend, layout = store.backend, signature.operands[0].layout if signature.operands else None
    start, nbytes = (_start(backend, layout), layout.nbytes) if layout else (None, 0)

    def run(buffers: Sequence[int], args: Any, _: Any) -> None:
        payloads: list[Any] = []
        if start is not None:
            payloads.append(ctypes.string_at(store.blocks[buffers[0]].address + start, nbytes))
        elif layout is not None:
            payloads.append(bytes_of(backend.download(store.blocks[buffers[0]], layout)))
        if backend.asynchronous:
            host.background("fence", backend.fence(), partial(passed, args, payloads))
        else:
            mailbox.resolve(args, payloads)

    def passed(args: Any, payloads: list[Any], _: Any, error: BaseException | None) -> None:
        if error is not None:
            raise error
        mailbox.resolve(args, payloads)

    return run


def _receiver(signature: Signature, host: Host, store: Store, mailbox: Mailbox) -> Run:
    backend, layout = store.backend, signature.operands[0].layout
    start = _start(backend, layout)

    def run(buffers: Sequence[int], _: Any, externals: Sequence[Any]) -> None:
        data = externals[0]
        if start is not None and (block := store.blocks.get(buffers[0])) is not None:
            ctypes.memmove(block.address + start, data, len(data))
        else:
            with store.holding(signature.operands, buffers) as (block,):
                backend.upload(block, layout, np.ndarray(layout.shape, DTYPES[layout.dtype], data))

    return run


KINDS: dict[str, Callable[[Signature, Host, Store, Mailbox], Run]] = {"send": _sender, "receive": _receiver}
