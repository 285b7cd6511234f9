"""Breaks the rules one at a time. The simulation must notice each, by the check that is meant for it."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest

from tensorrelay._client import commands, credits
from tensorrelay._client.client import Client
from tensorrelay._client.credits import Credits
from tensorrelay._client.table import TokenTable
from tensorrelay._ops import transfer
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes import lowering
from tensorrelay_workers.engine.engine import Engine
from tensorrelay_workers.engine.op import COVER, Op
from tensorrelay_workers.engine.session import Session
from tensorrelay_workers.engine.tracker import DependencyTracker
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.messages import Control
from tensorrelay_workers.protocol.signature import READ, WRITE
from tensorrelay_workers.runtime.mailbox import Mailbox
from tensorrelay_workers.runtime.ranks import Ranks
from tensorrelay_workers.runtime.replay import Replay
from tests.faults import invariants
from tests.faults.simulation import run_schedule
from tests.faults.test_replays import count_until_three
from tests.support.interpreter import interpreted

WRONG_VALUE = "Arrays are not equal"


class Sabotage(NamedTuple):
    owner: type
    method: str
    broken: Callable
    """Stands in for the method, and is given that first."""
    noticed_as: str
    run: Callable


SABOTAGE = {}


def breaks(owner, method, noticed_as, *, favourite=None, workers=3, run=None, first=0):
    """`first` is the seed at which to start looking, for a fault that few schedules meet."""

    def register(broken):
        schedule = run or (lambda seed: run_schedule(first + seed, workers, favourite))
        SABOTAGE[broken.__name__] = Sabotage(owner, method, broken, noticed_as, schedule)

    return register


# Ordering


@breaks(DependencyTracker, "enter", WRONG_VALUE)
def a_writer_passes_a_held_reader(enter, tracker, op):
    lasts = {buffer: line.last for buffer, line in tracker.queues.items() if line.last}
    claims = op.claims()
    claims |= {buffer: READ for buffer in claims if buffer in lasts and lasts[buffer].mode == READ}
    with mock.patch.object(Op, "claims", return_value=claims):
        enter(tracker, op)


@breaks(DependencyTracker, "__init__", WRONG_VALUE)
def an_op_passes_a_held_op_on_its_buffer(init, tracker, *args):
    class Unlisted(dict):
        def keys(self):
            return set()

    init(tracker, *args)
    tracker.queues = Unlisted()


@breaks(Engine, "_admit", "ran before what it comes after|ran after a failure")
def after_is_ignored_within_a_worker(admit, engine, op_id, instruction, *rest):
    admit(engine, op_id, (*instruction[:3], (), *instruction[4:]), *rest)


@breaks(Session, "receive", "waits for nothing|hangs|Arrays are not equal")
def messages_are_taken_as_they_come(receive, session, number, acked, message):
    receive(session, session.taken + len(session._ahead), acked, message)


@breaks(Session, "keep", "waits for nothing|hangs")
def what_a_broken_channel_loses_is_not_sent_again(*_):
    pass


# Lifetime


@breaks(DependencyTracker, "orphan", "has been freed")
def a_buffer_is_freed_under_a_held_op(_, tracker, buffer):
    tracker._free(buffer)


@breaks(DependencyTracker, "_advance", "memory is left")
def a_buffer_with_held_ops_is_never_freed(advance, tracker, buffer):
    with mock.patch.object(tracker, "_free"):
        advance(tracker, buffer)


@breaks(Tensor, "_view", "has been freed|has been dropped")
def a_view_does_not_keep_its_buffer(view, tensor, *args):
    made = view(tensor, *args)
    tensor._buffer.handles -= 1
    return made


# Failures


@breaks(Op, "claims", "ran in spite of a failure")
def a_partial_write_clears_a_failure(claims, op):
    return {buffer: mode | COVER * (mode == WRITE) for buffer, mode in claims(op).items()}


@breaks(DependencyTracker, "leave", "ran in spite of a failure")
def a_failure_poisons_nothing(leave, tracker, op, *_):
    leave(tracker, op, None)


@breaks(TokenTable, "fail_worker", "outlives its worker")
def a_death_fails_no_token(fail_worker, table, queue, failure):
    settle = table.settle
    with mock.patch.object(table, "settle", lambda token, end: token._queue is queue or settle(token, end)):
        fail_worker(table, queue, failure)


# Flow control


def copy_past_a_held_one(seed):
    """There is credit for one copy, and the first cannot start."""
    limits = {credits: {"BUDGET": 1}, transfer: {"INLINE_BYTES": 0}}
    with interpreted(seed, 2, limits=limits) as (ex, network):
        held, free, (ref, _) = ex.ones(4), ex.ones(4), network.gate()
        ex.memset(held, 2, after=ref)
        targets = [ex.zeros(4, on=1) for _ in range(2)]
        ex.memcpy(targets[0], held)
        network.run()
        ex.memcpy(targets[1], free).result()


def test_a_copy_that_cannot_start_holds_no_credit():
    copy_past_a_held_one(0)


@breaks(Credits, "ask", "memcpy at .* hangs", run=copy_past_a_held_one)
def credit_goes_to_a_copy_with_a_held_half(ask, budget, half):
    if (copy := budget._halves.get(half)) and not copy.asked:
        copy.asked = len(copy.halves) - 1
    ask(budget, half)


@breaks(Client, "has_capacity", "waits for capacity that will never come")
def held_ops_count_against_the_bound(_, client, queue):
    return queue.submitted - queue.settled < commands.LIMIT


# Collectives


@breaks(Mailbox, "deliver", "a mailbox is left", favourite="collective", workers=5)
def a_late_message_is_kept(deliver, mailbox, message, lent):
    with mock.patch.object(mailbox, "_latest", -(1 << 62)):
        deliver(mailbox, message, lent)


@breaks(Ranks, "end", "memory is left", favourite="collective", workers=5)
def a_rank_keeps_its_temporaries(end, parts, op, *, failed):
    return end(parts, op, failed=failed) * failed


@breaks(TokenTable, "control", "waits for nothing|hangs", favourite="collective", workers=5)
def a_failure_breaks_no_other_rank(control, table, token, kind, *rest):
    if kind != Control.BREAK:
        control(table, token, kind, *rest)


@breaks(TokenTable, "hear", "has no reason to fail", favourite="collective", workers=5)
def the_first_failure_to_be_heard_wins(hear, table, collective, queue, failure):
    hear(table, collective, queue, failure)
    if collective._stall is not None:
        table._conclude(collective, collective._stall)


# Replays


@breaks(Replay, "_pass", "hangs", run=lambda seed: count_until_three(4))
def a_worker_heeds_only_its_own_offer(exchange, replay, least, *actions):
    yield from exchange(replay, least, *actions)
    return least


@breaks(lowering._Use, "operand", "ran in spite of a failure", favourite="replay")
def an_input_counts_as_overwritten(operand, use, position):
    return operand(dataclasses.replace(use, input=None), position)


@pytest.mark.parametrize("name", SABOTAGE)
def test_the_simulation_notices_a_broken_rule(name, monkeypatch):
    owner, method, broken, noticed_as, run = SABOTAGE[name]
    sound = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **kwargs: broken(sound, *args, **kwargs))
    # What a user would see must give it away: a wrong value, a wrong error, a hang or a leak.
    monkeypatch.setattr(invariants, "check_client", lambda _: None)
    monkeypatch.setattr(invariants, "check_worker", lambda _: None)
    others = set()
    for seed in range(1000):
        try:
            run(seed)
        except (AssertionError, LookupError, UsageError) as error:
            if re.search(noticed_as, str(error)):
                return
            others.add(str(error).strip().partition("\n")[0][-80:])
    pytest.fail(f"no schedule failed with {noticed_as!r}. Other failures: {sorted(others)[:20]}")
