"""The tokens that have not settled, who waits for each, and what their workers must be told of it.

The ranks of a collective come to one outcome, and while all goes well that takes no message. A rank never
fails by itself for a failed input or a lack of memory. It *stalls*, and the driver polls the others, which
answer once their own inputs are settled. All are then broken with the earliest failure. An urgent failure
breaks them at once. No rank completes before all have started, so a cancellation that stops one stops all.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

from tensorrelay._client import unseen
from tensorrelay._client.loop import Loop
from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.token import GlobalToken, Listener, Token
from tensorrelay._ir.site import op_of
from tensorrelay_workers.protocol.failure import Failure, earliest
from tensorrelay_workers.protocol.messages import Control
from tensorrelay_workers.protocol.payload import ArrayPayload, Payload, Stored


class TokenTable:
    def __init__(self, loop: Loop) -> None:
        self.last_id = 0
        """Ops and buffers count up together."""
        self.unsettled: dict[int, Token[Any]] = {}
        """In program order. A `GlobalToken` that has failed early stays until its last rank has ended."""
        self.unseen = unseen.Unseen()
        self.outside: dict[Token[Any], bool] = {}
        """Ops that may wait on the user: True if for an ObjectRef, False if in a function of theirs."""
        self.collectives: dict[int, GlobalToken] = {}
        """Those that have no outcome yet."""
        self._loop = loop
        self._borrowed: dict[Token[Any], list[tuple[int, int]]] = {}
        """For an op, each external dependency that got a stored payload, and the incarnation that owns it."""
        self._ahead: dict[Token[Any], Payload | None] = {}
        """The results of ops that were reported before one that they come after."""
        self._settled: deque[Token[Any]] = deque()
        """Tokens whose listeners have yet to hear."""
        self._unwoken: deque[Token[Any]] = deque()
        """The same for those that `skim` has settled, whose listeners are all waiters."""
        self._announcing = False

    def find(self, op_id: int, queue: CommandQueue) -> Token[Any] | None:
        """The token of one worker's share of an op."""
        token = self.unsettled.get(op_id)
        return token and token._on(queue.index)

    def waits_outside(self, token: Token[Any], *, on_ref: bool) -> None:
        if not token._done:
            self.outside[token] = on_ref or self.outside.get(token, False)

    def is_behind_user(self, token: Token[Any], *, counts_functions: bool) -> bool:
        """Whether an earlier op may end only by the user's doing: it takes an ObjectRef, or is a replay."""
        outside = (each for each, on_ref in self.outside.items() if on_ref or counts_functions)
        replays = (each for each in self.collectives.values() if op_of(each._site) == "replay")
        return any(each._id < token._id for each in chain(outside, replays))

    # Controls

    def resolve(self, token: Token[Any], external: int, value: Payload | Failure | None) -> None:
        if isinstance(value, Stored) and value.lost and not token._done:
            self._borrowed.setdefault(token, []).append((external, value.lost.origin))
        self.control(token, Control.RESOLVE, external, value)

    def abort(self, token: Token[Any], failure: Failure) -> None:
        if (whole := token._whole) is not None and whole._is_collective:
            token = whole
        if isinstance(token, GlobalToken):
            for rank in token._unfinished():
                self.control(rank, Control.ABORT, 0, failure)
        elif token._parts:
            for part in token._parts:
                self.abort(part, failure)
        elif token._queue is None:
            self.settle(token, failure)
        else:
            self.control(token, Control.ABORT, 0, failure)

    def hurry(self, token: Token[Any], *, even_last: bool = False) -> None:
        """Tells a busy worker not to sit on this completion. After its last op it is idle, and will not."""
        for queue in token._waits_on():
            if even_last or token._id != queue.last_op:
                queue.controls.append((Control.WANT, token._id, 0, None))
                self._loop.wake()

    def control(self, token: Token[Any], kind: Control, external: int, value: Any) -> None:
        if not token._done and (queue := token._queue) is not None:
            queue.controls.append((kind, token._id, external, value))
            # The control reaches the worker no later than an op that is still here, so the outcome is sure.
            if isinstance(value, Failure) and value.urgent and token._id > queue.last_sent:
                self.settle(token, value)
            self._loop.wake()

    # Waiting

    def listen(self, token: Token[Any], listener: Listener) -> None:
        """Listeners run under the lock, and may not block."""
        if token._done:
            listener(token)
        elif token._listeners is None:
            token._listeners = [listener]
        else:
            token._listeners.append(listener)

    def when_ended(self, tokens: Sequence[Token[Any]], then: Callable[[], None]) -> None:
        """However each of them ends."""
        lacking = len(tokens) + 1

        def ended(_: object) -> None:
            nonlocal lacking
            lacking -= 1
            if lacking == 0:
                then()

        for token in tokens:
            self.listen(token, ended)
            self.hurry(token, even_last=True)
        ended(None)

    def begin_wait(self, token: Token[Any], listener: Listener) -> None:
        """`listener` may hear twice, and on any thread."""
        # A token has no id while its op is only written down for automatic replay.
        if token._id and not (token._listeners or token._abandoned):
            self.hurry(token)
        # No call between these two, as `skim` compares them.
        token._waiters += 1
        if token._done:
            listener(token)
        elif token._listeners is None:
            token._listeners = [listener]
        else:
            token._listeners += (listener,)

    def give_up(self, token: Token[Any], listener: Listener) -> None:
        if token._listeners and listener in token._listeners:
            token._waiters -= 1
            token._listeners.remove(listener)
        elif token._done and token._waiters:
            token._waiters -= 1
        token._abandoned = True
        if token._failure and not token._waiters:
            self.unseen.see(token._failure)
            unseen.log(token._failure, "an op failed as its waiter gave up")

    # Settling

    def complete(self, queue: CommandQueue, op_ids: Sequence[int]) -> None:
        """Settles a worker's ops that have no result."""
        unsettled, plain = self.unsettled, not (self.outside or self._borrowed)
        for op_id in op_ids:
            if (token := unsettled.get(op_id)) is None:
                continue
            # The first two cases are all that `settle` would do, for most ops of a stream.
            if type(token) is GlobalToken and not token._ranks:
                queue.settled += token._weight if token._waiting & queue.bit else 0
                token._waiting &= ~queue.bit
                if token._waiting:
                    continue
                if plain and not token._listeners:
                    token._done = True
                    del unsettled[op_id]
                    self.collectives.pop(op_id, None)
                else:
                    self._conclude(token, None)
            elif type(token) is Token and plain and not (token._listeners or token._behind):
                token._done = True
                queue.settled += token._weight
                del unsettled[op_id]
            else:
                self.settle(token._on(queue.index), None)

    def skim(
        self, queue: CommandQueue | None, done: Sequence[int], results: Sequence[tuple[int, Any]] = ()
    ) -> bool:
        """Settles ops of a worker or of the driver, for as long as that only wakes waiters. Says whether that
        was all of them.

        This is for a caller's thread. No token changes across a call, so after Ctrl-C, as after False, the
        same ops can be settled again from the first.
        """
        unsettled = self.unsettled
        for op_id, result in chain(zip(done, repeat(None)), results):
            if type(result) is tuple:
                result = ArrayPayload(*result)
            elif op_id < 0 or type(result) is Stored:
                return False
            if (token := unsettled.get(op_id)) is None:
                continue
            listeners = token._listeners
            if token._behind or (listeners and len(listeners) != token._waiters):
                return False
            if type(token) is GlobalToken:
                if token._ranks or token._done or token._stall or result is not None or queue is None:
                    return False
                queue.settled += token._weight if token._waiting & queue.bit else 0
                token._waiting &= ~queue.bit
                if token._waiting:
                    continue
                if op_id in self.collectives:
                    del self.collectives[op_id]
            else:
                if queue is not None:
                    queue.settled += token._weight
                if result is not None:
                    token._payload = result
            token._done = True
            del unsettled[op_id]
            if token in self.outside:
                del self.outside[token]
            if token in self._borrowed:
                del self._borrowed[token]
            if listeners:
                self._unwoken += (token,)
        return True

    def wake_waiters(self) -> None:
        while self._unwoken:
            token = self._unwoken[0]
            for wake in token._listeners or ():
                wake(token)
            token._listeners = None
            del self._unwoken[0]

    def settle(self, token: Token[Any] | None, outcome: Payload | Failure | None) -> None:
        """Ends a token of the driver or of one worker."""
        if token is None or token._done:
            return
        if token._behind:
            outcome = self._ahead.pop(token, outcome)
            if not isinstance(outcome, Failure) and self._hold_back(token, outcome):
                return
            token._behind = ()
        self._record(token, outcome)
        if token._queue is not None:
            token._queue.settled += token._weight
        if token._whole is None:
            del self.unsettled[token._id]
        else:
            self._end_rank(token._whole, token)
        self.announce()

    def _record(self, token: Token[Any], outcome: Payload | Failure | None) -> None:
        if isinstance(outcome, Failure):
            token._failure = outcome
            # A mistake that several workers meet counts once.
            op, is_own = token._whole or token, outcome.origin == token._id
            if not (is_own and op._is_counted):
                op._is_counted |= self.unseen.record(token._id, outcome) and is_own
            if token._waiters:
                self.unseen.see(outcome)
            elif token._abandoned and self.unseen.see(outcome):
                unseen.log(outcome, "an op failed after its waiter gave up")
        elif outcome is not None:
            token._payload = outcome
        token._done = True
        if self.outside:
            self.outside.pop(token, None)
        if self._borrowed:
            self._borrowed.pop(token, None)
        if token._listeners or outcome is not None:
            self._settled.append(token)

    def _hold_back(self, token: Token[Any], result: Payload | None) -> bool:
        """Keeps a token from being seen done before those that it comes after."""
        earlier = next((each for each in token._behind if not each._done), None)
        if earlier is None or (token._queue is not None and token._queue.lost):
            return False
        self._ahead[token] = result
        self.listen(earlier, lambda _: self.settle(token, None))
        self.hurry(earlier, even_last=True)
        return True

    def _end_rank(self, whole: GlobalToken, rank: Token[Any]) -> None:
        assert rank._queue is not None
        whole._waiting &= ~rank._queue.bit
        rank._whole, failure = None, rank._failure
        if failure is not None and (failure.urgent or whole._is_collective):
            self._conclude(whole, failure)
        elif not whole._waiting:
            for _, each in sorted(whole._ranks.items(), reverse=True):
                failure = earliest(each._failure, failure) if failure else each._failure
            self._conclude(whole, failure or (rank._payload if whole._is_collective else None))
        elif whole._is_collective:
            self.hear(whole, rank._queue, None)

    def _conclude(self, whole: GlobalToken, outcome: Payload | Failure | None) -> None:
        if not whole._waiting:
            self.unsettled.pop(whole._id, None)
        if whole._done:
            return
        self._record(whole, outcome)
        if self.collectives.pop(whole._id, None):
            for rank in whole._unfinished():
                self.control(rank, Control.BREAK, 0, outcome)
        self.announce()

    def hear(self, collective: GlobalToken, queue: CommandQueue, failure: Failure | None) -> None:
        """A rank has stalled or, with None, has answered a poll."""
        if failure is not None:
            if collective._stall is None:
                collective._unanswered = collective._waiting
                for rank in collective._unfinished():
                    self.control(rank, Control.POLL, 0, None)
            collective._stall = earliest(collective._stall, failure)
        collective._unanswered &= ~queue.bit
        if collective._stall is not None and (collective._stall.urgent or not collective._unanswered):
            self._conclude(collective, collective._stall)

    def announce(self) -> None:
        # A queue rather than recursion, as listeners settle further tokens in chains of any length.
        if self._announcing or not self._settled:
            return
        try:
            self._announcing = True
            self._loop.wake()
            while self._settled:
                token = self._settled[0]
                while token._listeners:
                    token._listeners.pop()(token)
                if isinstance(token._payload, Stored) and token._payload.lost:
                    token._payload = None  # Its worker need not keep it for the token's sake.
                del self._settled[0]
        finally:
            self._announcing = False

    def fail_worker(self, queue: CommandQueue, failure: Failure) -> None:
        """Fails all that depends on a worker that is lost."""
        for token in [token for token in self.unsettled.values() if queue in token._waits_on()]:
            self.settle(token._on(queue.index), failure)
        # Even if its rank is done, its messages may not have arrived.
        for collective in [each for each in self.collectives.values() if queue in each._queues.values()]:
            self._conclude(collective, failure)
        # A fetch from a dead node may take Ray minutes to give up.
        for token, externals in list(self._borrowed.items()):
            for external, incarnation in externals:
                if incarnation == queue.incarnation:
                    self.resolve(token, external, failure)

    def fail_all(self, failure: Callable[[Token[Any]], Failure]) -> None:
        for token in list(self.unsettled.values()):
            for each in token._unfinished() if isinstance(token, GlobalToken) else (token,):
                self.settle(each, failure(each))
