"""Runs simulated schedules on every core. Every fifth is of ops that move split tensors."""

import multiprocessing
import traceback

from tests.faults import resharding, simulation

PATIENCE = 300


def run(count, seed):
    """Gives the number of events, and a report for each schedule that broke a rule."""
    events, faults = 0, []
    with multiprocessing.get_context("spawn").Pool() as pool:
        outcomes = pool.imap(_one, range(seed, seed + count))
        for number in range(seed, seed + count):
            try:
                length, fault = outcomes.next(PATIENCE)
            except multiprocessing.TimeoutError:
                return events, [*faults, f"the schedule of seed {number} hangs or crashes"]
            events += length
            faults += filter(None, [fault])
    return events, faults


def _one(seed):
    try:
        return len((simulation if seed % 5 else resharding).run_schedule(seed)[0]), None
    except Exception:
        return 0, traceback.format_exc()
