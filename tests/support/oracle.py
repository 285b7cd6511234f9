"""Runs a recorded program serially in NumPy, and checks each token's outcome against the rules.

Whether a cancel, a death or a memory limit caught an op is a race, so the oracle takes that from the
run, and checks that the op was exposed to it and that everything else follows.
"""

import dataclasses
import re

import numpy as np

import tensorrelay as tr
from tests.support.program_records import Gate


def check_outcomes(program, *, memory_is_limited=False):
    model = [np.zeros(shape, np.int32) for shape in program.shapes]
    poisoned = [[] for _ in model]
    maybe_ran, unknown = set(), set()
    for number, entry in enumerate(program.entries):
        token, failure = entry.token, entry.token._failure
        where = f"op {number}, {token!r}"
        assert token.done(), f"{where} hangs"
        met = [cause for buffer in entry.reads for cause in poisoned[buffer]]
        followed = [item for item in entry.after if not isinstance(item, Gate) and item.token._failure]
        failed_gate = any(isinstance(item, Gate) and item.fails for item in entry.after)
        if entry.reads & unknown:
            unknown |= entry.writes
        if failure is None:
            if _was_sent_by_the_dead(entry, met):
                met = []
                unknown |= entry.writes
            reasons = [failed_gate, entry.raises, *(id(cause) not in maybe_ran for cause in met)]
            assert not any(reasons), f"{where} ran in spite of a failure"
            assert all(_may_have_run(item, entry) for item in followed), f"{where} ran after a failure"
            assert all(part.done() and not part._failure for part in (entry.parts or {}).values()), where
            expected = entry.effect(model)
            if not entry.reads & unknown:
                np.testing.assert_array_equal(token.result(), expected, where)
            for buffer in entry.covers:
                poisoned[buffer] = []
            continue

        met += [item.token._failure for item in followed]
        own = failure.origin == token._id
        if failure.error is tr.WorkerLostError:
            allowed = failure.origin in [cause.origin for cause in met] + [
                queue.incarnation for queue in entry.queues if queue.lost
            ]
        elif failure.error is tr.OpCancelledError:
            allowed = entry.cancelled if own else failure in met
        elif any(cause.error is tr.WorkerLostError for cause in met):
            allowed = True  # What it depended on may have run, and been lost before that was reported.
        elif any(cause.urgent for cause in met):
            allowed = failure in met
        elif met:
            allowed = failure.origin == min(cause.origin for cause in met)
        elif failure.error is tr.OutOfMemoryError:
            allowed = (own or failure.origin in entry.intermediates) and memory_is_limited
        else:
            allowed = own and failure.error is tr.OpError and (failed_gate or entry.raises)
            if allowed and not failed_gate:
                entry.effect(model)
        assert allowed, f"{where} has no reason to fail with {failure.message}"
        if entry.replays and own and (ran := re.search(r"after (\d+) iterations", failure.message)):
            entry.effect(model, int(ran[1]))
        if entry.parts is not None:
            _settle_parts(entry, where, poisoned, unknown)
            continue
        if entry.is_rank and failure.error is tr.WorkerLostError:
            unknown |= entry.writes
        if entry.returns and failure.origin == token._queue.incarnation:
            # It may have run, and been built on, before its result was lost on the way home.
            entry.effect(model)
            failure = dataclasses.replace(failure)
            maybe_ran.add(id(failure))
        for buffer in entry.writes:
            poisoned[buffer].append(failure)


def _settle_parts(entry, where, poisoned, unknown):
    """All parts of a failed collective fail alike, unless a death came when they had all started."""
    failure = entry.token._failure
    for buffer, part in entry.parts.items():
        assert part.done(), f"a part of {where} hangs"
        if failure.error is tr.WorkerLostError:
            unknown.add(buffer)
        else:
            assert part._failure, f"a part of {where} completed"
        if part._failure:
            assert part._failure == failure or part._failure.urgent, f"a part of {where} fails differently"
            poisoned[buffer].append(part._failure)
        elif buffer in entry.covers:
            poisoned[buffer] = []


def _was_sent_by_the_dead(entry, met):
    """A worker may run ops, and message a peer what they made, but die before it reports them."""
    dead = {queue.incarnation for queue in entry.queues - {entry.token._queue} if queue.lost}
    return entry.parts is None and any(cause.origin in dead for cause in met)


def _may_have_run(earlier, entry):
    """Only its result was lost, or only its report, after a peer had been told of its end."""
    failure, queue = earlier.token._failure, earlier.token._queue
    if queue is entry.token._queue:
        return earlier.returns and failure.error is tr.WorkerLostError
    return queue is not None and failure == queue.lost


def check_nothing_is_stranded(program):
    """With all quiet, each unfinished op waits for a closed gate or for another that it depends on."""
    pending = []
    for number, entry in enumerate(program.entries):
        where = f"op {number}, {entry.token!r}"
        if entry.token.done():
            met = (item.is_open if isinstance(item, Gate) else item.token.done() for item in entry.after)
            assert entry.token._failure or all(met), f"{where} ran before what it comes after"
            # An expression's earlier ops are not cancelled with its last.
            pending += [entry] * any(op in entry.token._owner.table.unsettled for op in entry.intermediates)
            continue
        assert not entry.cancelled, f"{where} ignores its cancellation"
        assert not any(queue.lost for queue in entry.queues if entry.parts or queue is entry.token._queue), (
            f"{where} outlives its worker"
        )
        followed = [item.token for item in entry.after if not isinstance(item, Gate)]
        assert not any(token._failure and token._failure.urgent for token in followed), f"{where} is doomed"
        assert (
            any(isinstance(item, Gate) and not item.is_open for item in entry.after)
            or not all(token.done() for token in followed)
            or (entry.replays and any(other.replays is entry.replays for other in pending))
            or any(
                (other.writes | other.lent) & (entry.reads | entry.writes)
                or other.reads & (entry.writes | entry.lent)
                for other in pending
            )
        ), f"{where} waits for nothing"
        pending.append(entry)


def check_nothing_goes_unreported(program, barrier):
    roots = {
        failure.origin
        for entry in program.entries
        if (failure := entry.token._failure) and failure.error is not tr.OpCancelledError
    }
    reported = {barrier._failure.origin, *barrier._failure.others} if barrier._failure else set()
    assert roots <= reported
    hidden = {origin for entry in program.entries if entry.token._failure for origin in entry.intermediates}
    # A large copy may fail as a whole, and its receiving worker die before it hears of that.
    hidden |= {entry.token._id for entry in program.entries if entry.is_rank and entry.token._failure}
    assert all(origin < 0 for origin in reported - roots - hidden)
