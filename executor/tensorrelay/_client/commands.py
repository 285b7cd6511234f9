"""Turns instructions into entries of the command queues, and gives each its token.

An op on several workers has one id, one token and one packed instruction. What repeats travels as a small
number, which a NAME note has given its meaning on each worker.

Everything here runs under the lock. Ctrl-C may stop it at any call, so an op is either in all of its queues
or in none.
"""

import itertools
import time
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from tensorrelay._client import externals as dependencies
from tensorrelay._client.loop import Loop
from tensorrelay._client.pool import WorkerPool
from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.table import TokenTable
from tensorrelay._client.templates import Names, Template
from tensorrelay._client.token import GlobalToken, Owner, Token
from tensorrelay._ir.instruction import Form, Series
from tensorrelay._ir.placement import PerWorker, workers_of
from tensorrelay_workers.protocol import messages
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Control, Note
from tensorrelay_workers.protocol.signature import Signature

LIMIT = 32768
"""Units of runnable work in flight to one worker."""
MAX_NAMES = 16384
MAX_NAMED_BYTES = 16 << 20
"""The signature of a graph holds all of its ops."""

_BYTES_A_STEP = 256
"""What an instruction of a template counts as, for what a worker keeps of it."""

_FREE, _RUN = Note.FREE.value, Note.RUN.value
_SIGNAL = Signature("signal", (), {})


class Commands:
    def __init__(self, owner: Owner, loop: Loop, table: TokenTable, pool: WorkerPool) -> None:
        self.is_congested = False
        """Whether some worker may have its fill of work."""
        self.traced: dict[int, tuple[str, float]] | None = None
        """While a trace is on: the site of each op, and when it was submitted."""
        self._owner = owner
        self._loop = loop
        self._table = table
        self._pool = pool
        self._pack = messages.packer([])
        self._names: dict[tuple[Form, str], Names] = {}
        self._templates: dict[Series, Template] = {}
        self._numbers: dict[Hashable, int] = {}
        self._named_bytes = 0
        self._signals = [Form({queue.index: _SIGNAL}, 0) for queue in pool.queues]
        self._by_mask: dict[int, list[CommandQueue]] = {}

    def submit(
        self,
        site: str,
        form: Form,
        ids: Any,
        args: Any,
        tokens: list[Token[Any]],
        weight: int = 0,
        after: Sequence[Any] = (),
        externals: Any = (),
        lost: Mapping[int, Failure] | None = None,
    ) -> None:
        """Adds the op's token to `tokens` in the same instant as the op to its queues.

        `ids`, `args` and `externals` may each be a `PerWorker`. `weight` is beyond the form's own. The op
        fails at once on the workers in `lost`.
        """
        names = self._names.get((form, site)) or self._name(form, site)
        op_id, queue, weight = self._table.last_id + 1, names.only, weight + form.weight
        token: Token[Any]
        if queue is None:
            token = GlobalToken(self._owner, op_id, names.queues, form.mask, site, weight, form.is_collective)
        else:
            token = Token(self._owner, op_id, queue, site, weight)
        if after or externals or lost or type(ids) is PerWorker or type(args) is PerWorker:
            self._submit_each(token, form, names, ids, args, tokens, after, externals, lost or {})
            return
        instruction = (names.form, ids, (op_id, *args) if form.is_collective else args, (), 0, names.site)
        self._append(token, names.listed, (self._pack if queue is None else queue.pack)(instruction), tokens)

    def _submit_each(
        self,
        token: Token[Any],
        form: Form,
        names: Names,
        ids: Any,
        args: Any,
        tokens: list[Token[Any]],
        after: Sequence[Any],
        externals: Any,
        lost: Mapping[int, Failure],
    ) -> None:
        """Packs an instruction for each worker, as something in it differs between them."""
        packed, connections, count = {}, [], len(tokens)
        after, copies = dependencies.landings(after)
        for worker in names.queues if copies else ():
            token._on(worker)._behind = copies
        for worker, queue in names.queues.items():
            own_ids, own_args, own_externals = (
                each[worker] if type(each) is PerWorker else each for each in (ids, args, externals)
            )
            # No rank of a collective goes ahead without the others, so one can wait for all.
            waits = dependencies.share_of(after, queue, names.queues) if form.is_collective else after
            follows, signals = dependencies.sort_out(waits, queue)
            own_args = (token._id, *own_args) if form.is_collective else own_args
            instruction = (
                names.form,
                own_ids,
                own_args,
                follows,
                len(own_externals) + len(signals),
                names.site,
            )
            packed[queue] = queue.pack(instruction)
            connections.append((worker, own_externals, signals))
        try:
            self._append(token, names.listed, packed, tokens)
            for worker, failure in lost.items():
                self._table.control(token._on(worker), Control.ABORT, 0, failure)
            for worker, own_externals, signals in connections:
                if own_externals or signals:
                    rank = token._on(worker)
                    dependencies.connect(
                        self._table, rank, own_externals, signals, partial(self._signal, rank)
                    )
            self._loop.wake()
        except BaseException:
            if len(tokens) > count:  # Ctrl-C came while its external dependencies were being connected.
                interrupted = Failure.cancelled(token._id, token._site, "was interrupted")
                self._table.abort(token, next(iter(lost.values()), interrupted))
            raise

    def _signal(self, token: Token[Any], source: Token[Any], external: int) -> bool:
        """Has the worker of one op resolve an external dependency of another, if it can."""
        queue, target = source._queue, token._queue
        if source._done or token._done or queue is None or target is None or target.peer is None:
            return False
        self._pool.connect(queue, target)
        form = self._signals[queue.index]
        names = self._names.get((form, token._site)) or self._name(form, token._site)
        args = (target.index, target.incarnation, token._id, external)
        token._behind = (*token._behind, source)
        send: Token[None] = Token(self._owner, self._table.last_id + 1, queue, token._site, 1)
        self._append(send, [queue], queue.pack((names.form, (), args, (source._id,), 0, names.site)), [])
        return True

    def _append(
        self, token: Token[Any], queues: Sequence[CommandQueue], packed: Any, tokens: list[Token[Any]]
    ) -> None:
        """`packed` is the instruction, or a dict with one for each queue."""
        try:
            self._commit(token, queues, packed, tokens)
        except BaseException:  # Ctrl-C between two queues.
            self._commit(token, queues, packed, tokens)
            raise
        finally:
            if not self._loop.is_awake:
                self._loop.wake()

    def _commit(
        self, token: Token[Any], queues: Sequence[CommandQueue], packed: Any, tokens: list[Token[Any]]
    ) -> None:
        op_id, weight, table = token._id, token._weight, self._table
        if table.last_id != op_id:
            table.last_id = op_id
            table.unsettled[op_id] = token
            tokens += (token,)
            if token._is_collective:
                table.collectives[op_id] = token  # type: ignore[assignment]
        entry = (op_id, packed) if type(packed) is bytes else None
        for queue in queues:
            if queue.last_op != op_id:
                queue.last_op = op_id
                queue.submitted = submitted = queue.submitted + weight
                queue.entries += entry or (op_id, packed[queue])
                if submitted - queue.settled >= LIMIT:
                    self.is_congested = True
                if submitted >= queue.seal_at:
                    queue.seal()
        if self.traced is not None:
            self.traced[op_id] = token._site, time.monotonic()

    def submit_series(
        self,
        series: Series,
        ids: Sequence[int],
        scalars: Sequence[Any],
        promised: Mapping[int, Token[Any]],
        tokens: list[Token[Any]],
    ) -> None:
        """Sends one note in place of all the instructions, and adds the token of each to `tokens`.

        Those at the positions in `promised` exist already. After Ctrl-C, a second call does what is left.
        """
        template, table = self._templates.get(series) or self._define(series), self._table
        if not tokens:
            first = table.last_id + 1
            table.last_id += len(series.steps)
            tokens += template.tokens(self._owner, first, promised)
        first = tokens[0]._id if tokens else 0
        table.unsettled.update(zip(itertools.count(first), tokens))
        for at in template.collectives:
            table.collectives[first + at] = tokens[at]  # type: ignore[assignment]
        value = (template.number, first, self._pack(scalars))
        packed = self._pack((_RUN, template.pick(ids), value, (), 0, 0))
        for queue, count, last, weight in template.shares:
            if not count:  # It only frees, which can be done twice.
                queue.entries += 0, packed
            elif queue.last_op < first:
                queue.last_op = first + last
                queue.submitted = submitted = queue.submitted + weight
                queue.entries += -count, packed
                if submitted - queue.settled >= LIMIT:
                    self.is_congested = True
                if submitted >= queue.seal_at:
                    queue.seal()
        if self.traced is not None:
            for token in tokens:
                self.traced[token._id] = token._site, time.monotonic()
        if template.shares and not self._loop.is_awake:
            self._loop.wake()

    def free(self, buffer_id: int, mask: int) -> None:
        queues = self._by_mask.get(mask)
        if queues is None:
            queues = self._by_mask[mask] = [self._pool.queues[worker] for worker in workers_of(mask)]
        note = (0, self._pack((_FREE, (buffer_id,), None, (), 0, 0)))
        for queue in queues:
            queue.entries += note

    # Names

    def forget(self) -> None:
        """Starts the numbering afresh, as when a worker has been replaced by one that knows no names."""
        self._names.clear()
        self._templates.clear()
        self._by_mask.clear()
        self._numbers.clear()
        self._named_bytes = 0

    def _make_room(self) -> None:
        if max(len(self._numbers), len(self._names)) >= MAX_NAMES or self._named_bytes > MAX_NAMED_BYTES:
            self.forget()
            for queue in self._pool.queues:
                queue.note(Note.UNNAME, ())

    def _define(self, series: Series) -> Template:
        self._make_room()
        names = [
            self._names.get((form, site)) or self._new_name(form, site) for site, form, *_ in series.steps
        ]
        number = self._numbers.get(series, len(self._numbers))
        template = Template(series, names, self._pool.queues, number)
        self._number(series, template.definitions())
        self._named_bytes += _BYTES_A_STEP * len(series.entries)
        self._templates[series] = template
        return template

    def _name(self, form: Form, site: str) -> Names:
        self._make_room()
        return self._new_name(form, site)

    def _new_name(self, form: Form, site: str) -> Names:
        queues = {worker: self._pool.queues[worker] for worker in form.workers}
        if form.is_collective:
            for queue in queues.values():
                self._pool.introduce(queue)
        if form not in self._numbers:
            self._named_bytes += form.nbytes
            self._number(form, {queue: form.packed[worker] for worker, queue in queues.items()})
        if (site, form.mask) not in self._numbers:
            self._number((site, form.mask), dict.fromkeys(queues.values(), site))
        only = None if form.is_collective or len(queues) > 1 else queues[form.workers[0]]
        names = self._names[form, site] = Names(
            self._numbers[form], self._numbers[site, form.mask], queues, [*queues.values()], only
        )
        return names

    def _number(self, name: Hashable, meanings: Mapping[CommandQueue, Any]) -> int:
        number = self._numbers.get(name, len(self._numbers))
        for queue, meaning in meanings.items():
            queue.note(Note.NAME, (number,), meaning)
        self._numbers[name] = number
        return number
