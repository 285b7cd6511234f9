"""What the kills and the soak share. All of it runs in a sandbox's child."""

import contextlib
import functools
import logging

import numpy as np
import ray

import tensorrelay as tr
from tests.support import oracle
from tests.support.gates import eventually
from tests.support.nodes import TwoNodes

PATIENCE = 120
"""Seconds after which a wait counts as a hang."""
SIDES = (6, 6, 300, 700)
"""The larger two cross workers through the object store."""


@functools.cache
def two_nodes():
    logging.getLogger("tensorrelay").setLevel(logging.CRITICAL)
    return TwoNodes()


def maybe_take_ref(program, refs):
    if program.random.random() < 0.15:
        token = program.random.choice(program.entries[-4:]).token
        refs.append((token, token.ref))


def check(program, refs):
    """Ends the program, and checks every token against serial NumPy and every ref against its token."""
    program.finish()
    with contextlib.suppress(tr.Error):
        program.ex.synchronize().result(PATIENCE)
    oracle.check_outcomes(program)
    for token, ref in refs:
        try:
            value = ray.get(ref, timeout=PATIENCE)
        except tr.Error as error:
            failure = error
        else:
            np.testing.assert_array_equal(value, token.result(0))
            continue
        assert token._failure, (token, failure)
        assert isinstance(failure, token._failure.error), (token, failure)


def check_nothing_is_left(ex):
    eventually(lambda: ex.stats().result(PATIENCE).live_bytes == 0, PATIENCE)
    table, pool = ex._stream.table, ex._stream.client.pool
    assert not any([table.unsettled, table.outside, table._borrowed, pool.credits._halves])


@contextlib.contextmanager
def noting(seed):
    try:
        yield
    except Exception as error:
        error.add_note(f"in the program of seed {seed}")
        raise
