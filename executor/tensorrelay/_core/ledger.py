"""The tokens that have not settled, who waits for each, and what their workers must be told of it."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any

from tensorrelay._core import unseen
from tensorrelay._core.group import Group
from tensorrelay._core.lane import Lane
from tensorrelay._core.token import Listener, Token
from tensorrelay_workers.protocol.errors import OpCancelledError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Control
from tensorrelay_workers.protocol.payload import Payload, Stored


class Ledger(ABC):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.unsettled: dict[int, Token[Any]] = {}
        self.unseen = unseen.Unseen()
        self.outside: dict[int, bool] = {}
        """Ops that may wait on the user: True if for an ObjectRef, False if in a function of theirs."""
        self.groups: dict[int, Group] = {}
        """Unfinished collectives."""
        self._borrowed: dict[int, list[tuple[int, int]]] = {}
        """For an op, its gates that were given a worker's stored parcel, with that worker's origin."""
        self._ahead: dict[int, Payload | None] = {}
        """The results of ops that were reported before one that they come after."""
        self._settled: deque[Token[Any]] = deque()
        """Tokens whose listeners have yet to hear."""
        self._announcing = False

    @abstractmethod
    def wake(self) -> None:
        """Has the loop thread send what is queued."""

    def waits_outside(self, token: Token[Any], *, on_ref: bool) -> None:
        if not token._done:
            self.outside[token._id] = on_ref or self.outside.get(token._id, False)

    # Controls

    def open(self, token: Token[Any], gate: int, value: Payload | Failure | None) -> None:
        if isinstance(value, Stored) and value.lost and not token._done:
            self._borrowed.setdefault(token._id, []).append((gate, value.lost.origin))
        self.control(token, Control.OPEN, gate, value)

    def join(self, send: Token[Any], receive: Token[Any]) -> None:
        """The send's mail opens the receive's first gate. Its failure, or its worker's, comes by here."""
        send._feeds, receive._source = receive._id, send
        if send._failure:
            self.open(receive, 0, send._failure)

    def abort(self, token: Token[Any], failure: Failure) -> None:
        if token._group is not None:
            token._group.cancel(failure)
        elif token._parts:
            for part in token._parts:
                self.abort(part, failure)
        elif token._lane is None:
            self.settle(token, failure)
        else:
            self.control(token, Control.ABORT, 0, failure)

    def hurry(self, token: Token[Any], *, spare_a_call: bool = True) -> None:
        """Tells a busy worker not to sit on this completion. After its last op it is idle, and will not."""
        if token._lane is not None and (not spare_a_call or token._id != token._lane.last_op):
            self.control(token, Control.WANT, 0, None)
        elif token._lane is None and token._group is not None:
            for part in token._group.parts.values():
                self.hurry(part, spare_a_call=spare_a_call)

    def control(self, token: Token[Any], kind: Control, gate: int, value: Any) -> None:
        if not token._done and (lane := token._lane) is not None:
            lane.controls.append((kind, token._id, gate, value))
            # The control reaches the worker no later than an op that is still here, so the outcome is sure.
            if isinstance(value, Failure) and value.urgent and token._id > lane.last_sent:
                self.settle(token, value)
            self.wake()

    # Waiting

    def listen(self, token: Token[Any], listener: Listener) -> None:
        """Listeners run under the lock, and may not block."""
        if token._done:
            listener(token)
        elif token._listeners is None:
            token._listeners = [listener]
        else:
            token._listeners.append(listener)

    def begin_wait(self, token: Token[Any], listener: Listener) -> None:
        with self.lock:
            token._waiters += 1
            if (not token._listeners or token._group) and not token._abandoned:
                self.hurry(token)
            if token._source and not (token._done or token._source._done or token._source in token._behind):
                token._behind = (*token._behind, token._source)
            self.listen(token, listener)
            if (lane := token._lane) is not None:
                lane.lockstep = token._id == lane.last_op and lane.submitted == lane.settled + 1
            if lane is None or token._id > lane.last_sent:
                self.wake()

    def give_up(self, token: Token[Any], listener: Listener) -> None:
        with self.lock:
            token._waiters -= 1
            if token._listeners and listener in token._listeners:
                token._listeners.remove(listener)
            token._abandoned = True
            if token._failure and not token._waiters:
                self.unseen.see(token._failure)
                unseen.log(token._failure, "an op failed as its waiter gave up")

    # Settling

    def settle(self, token: Token[Any] | None, outcome: Payload | Failure | None) -> None:
        if token is None or token._done:
            return
        op_id = token._id
        if token._behind:
            outcome = self._ahead.pop(op_id, outcome)
            if not isinstance(outcome, Failure) and self._hold_back(token, outcome):
                return
            token._behind = ()
        if isinstance(outcome, Failure):
            token._failure = outcome
            if token._feeds in self.unsettled:
                self.open(self.unsettled[token._feeds], 0, outcome)
            counts_as = op_id
            if token._kin is not None and outcome.origin == op_id and outcome.error is not OpCancelledError:
                counts_as = token._kin.setdefault(token._site, op_id)
            self.unseen.record(op_id, outcome, counts_as)
            if token._waiters:
                self.unseen.see(outcome)
            elif token._abandoned and self.unseen.see(outcome):
                unseen.log(outcome, "an op failed after its waiter gave up")
        elif outcome is not None:
            token._payload = outcome
        token._done = True
        del self.unsettled[op_id]
        if token._lane is not None:
            token._lane.settled += token._weight
        if self.outside:
            self.outside.pop(op_id, None)
        if self._borrowed:
            self._borrowed.pop(op_id, None)
        if token._listeners or outcome is not None:
            self._settled.append(token)
            self.announce()

    def _hold_back(self, token: Token[Any], result: Payload | None) -> bool:
        """Keeps a token from being seen done before those that it comes after."""
        earlier = next((each for each in token._behind if not each._done), None)
        if earlier is None or (token._lane is not None and token._lane.lost):
            return False
        self._ahead[token._id] = result
        self.listen(earlier, lambda _: self.settle(token, None))
        self.hurry(earlier, spare_a_call=False)
        return True

    def complete(self, lane: Lane, op_ids: Sequence[int]) -> None:
        """Settles ops that have no result."""
        find = self.unsettled.get
        plain = not (self.outside or self._borrowed)
        for op_id in op_ids:
            token = find(op_id)
            if plain and token is not None and not (token._listeners or token._behind):
                # All that `settle` would do, for most ops of a stream.
                token._done = True
                lane.settled += token._weight
                del self.unsettled[op_id]
            else:
                self.settle(token, None)

    def announce(self) -> None:
        # A queue rather than recursion, as listeners settle further tokens in chains of any length.
        if self._announcing or not self._settled:
            return
        try:
            self._announcing = True
            self.wake()
            while self._settled:
                token = self._settled[0]
                while token._listeners:
                    token._listeners.pop()(token)
                if isinstance(token._payload, Stored) and token._payload.lost:
                    token._payload = None  # Its worker need not keep it for the token's sake.
                del self._settled[0]
        finally:
            self._announcing = False

    def mourn(self, lane: Lane, failure: Failure) -> None:
        for token in [token for token in self.unsettled.values() if token._lane is lane]:
            self.settle(token, failure)
        for token in [token for token in self.unsettled.values() if token._source]:
            if token._source and token._source._lane is lane:
                self.open(token, 0, failure)
        # Even if its part is done, its mail may not have arrived.
        for group in [group for group in self.groups.values() if lane in group.parts]:
            group.end(failure)
        # A fetch from a dead node may take Ray minutes to give up.
        for op_id, gates in list(self._borrowed.items()):
            for gate, origin in gates:
                if origin == lane.origin and op_id in self.unsettled:
                    self.open(self.unsettled[op_id], gate, failure)
