"""An `after=` between workers: an op with no operand, whose message resolves a dependency of another.

Its args are that op's worker, its incarnation, its id and the dependency's number. Failures do not go by
message: the driver brings them to the same op.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.engine.op import Run
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.runtime.mailbox import Mailbox


def sender(host: Host, backend: Backend, mailbox: Mailbox) -> Run:
    def run(_: Sequence[int], args: Any, __: Any) -> None:
        if backend.asynchronous:
            host.background("fence", backend.fence(), partial(passed, args))
        else:
            mailbox.resolve(args)

    def passed(args: Any, _: Any, error: BaseException | None) -> None:
        if error is not None:
            raise error
        mailbox.resolve(args)

    return run
