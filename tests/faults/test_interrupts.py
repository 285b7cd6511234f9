"""Ctrl-C may land anywhere in a call. The op then happens whole or not at all, and nothing hangs."""

import contextlib
import gc
import itertools
import sys
import traceback

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._client import commands, queue
from tensorrelay._ops import transfer
from tensorrelay._ops.checks import CONVERTING
from tensorrelay._passes import calls, replay
from tensorrelay_workers.protocol import payload
from tests.faults.simulation import simulated
from tests.support.interpreter import interpreted

LIMITS = {
    queue: {"BATCH": 1},
    commands: {"MAX_NAMES": 5},
    transfer: {"INLINE_BYTES": 0},
    payload: {"INLINE_BYTES": 0},
}

# A call has hundreds of points, so the quick run takes a sample of them.
every_point = pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])

GRAPHS = []
# Each leaves `x` as 1 if it does not happen and as 2 if it does.
CALLS = {
    "tensor_op": lambda ex, x, one, far: ex.tensor_op("add", x, one, x),
    "after": lambda ex, x, one, far: ex.tensor_op("add", x, one, x, after=[far.token]),
    "copy": lambda ex, x, one, far: ex.memcpy(x, far),
    "collective": lambda ex, x, one, far: ex.broadcast([x, far], 1, after=[x.token]),
    "replay": lambda ex, x, one, far: GRAPHS[-1].replay(2),
    "upload": lambda ex, x, one, far: ex.memcpy(x, np.array([2])),
    "joins": lambda ex, x, one, far: (
        ex.wait(far.token),
        ex.stats(),
        ex.ready(),
        ex.read(far),
        ex.memset(x, 2),
    ),
}


def swallows(frame):
    """Python drops what a finaliser or a collector's callback raises."""
    return any(
        each.f_code.co_name in ("__del__", "_end", "gc_callback") for each, _ in traceback.walk_stack(frame)
    )


def interrupt(call, at):
    """Raises KeyboardInterrupt at one of the points where Python looks for signals. Says whether it did."""
    points = itertools.count()

    def profile(frame, event, _):
        if (
            event in ("call", "c_return")
            and frame.f_code.co_name != "<genexpr>"
            and not swallows(frame)
            and next(points) == at
        ):
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("is_idle", [False, True])
@every_point
def test_an_interrupted_call_leaves_the_executor_sound(name, is_idle, stride):
    with simulated(0, 2, limits=LIMITS) as (ex, network):
        network.flakiness = 0
        one = ex.create_dn_tensor([1])
        for at in itertools.count(0, stride):
            x, far = ex.create_dn_tensor([1]), ex.create_dn_tensor([2], on=1)
            if name == "replay":
                with ex.capture() as graph:
                    ex.memcpy(x, far)
                GRAPHS[:] = [graph]
            if is_idle:
                network.run()
            interrupted = interrupt(lambda: CALLS[name](ex, x, one, far), at)  # noqa: B023
            ex.recover(x)
            result, barrier = ex.read(x), ex.synchronize()
            network.run()
            network.trace.clear()
            assert barrier.result(0) is None
            assert result.result(0).tolist() in ([[1], [2]] if interrupted else [[2]])
            assert not ex._stream.table.collectives
            assert not any(process.worker.mailbox._boxes for process in network.workers)
            if not interrupted:
                break
        assert at > 20
        assert not CONVERTING.get()


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("write", [lambda ex, x: ex.memset(x, 2), lambda ex, x: x.__iadd__(1)])
def test_an_interrupted_write_reaches_every_shard_or_none_or_poisons_the_tensor(axis, write):
    with interpreted(0, 2) as (ex, network):
        network.flakiness = 0
        for at in itertools.count():
            x = ex.replicate([1]) if axis is None else ex.shard([1, 1])
            interrupted = interrupt(lambda: write(ex, x), at)  # noqa: B023
            with contextlib.suppress(tr.OpCancelledError):
                assert [int(shard[0]) for shard in x.shards] in (
                    [[1, 1], [2, 2]] if interrupted else [[2, 2]]
                )
            if not interrupted:
                break
        assert at > 20


def shift(x):
    x[1:] += x[:-1]


def permute(x):
    x[[0, 2, 1]] = x


def centre(x):
    x -= x.max()


@pytest.mark.parametrize("write", [shift, permute, centre])
@every_point
def test_an_interrupted_op_that_moves_data_happens_on_every_worker_or_none(write, stride):
    before = np.arange(1, 4)
    write(after := before.copy())
    with interpreted(0, 2) as (ex, network):
        network.flakiness = 0
        write(ex.shard(before))  # Planning changes nothing, and has most of the points.
        for at in itertools.count(0, stride):
            x = ex.shard(before)
            interrupted = interrupt(lambda: (write(x), x.token), at)  # noqa: B023
            assert np.asarray(x).tolist() in [after.tolist(), *[before.tolist()] * interrupted]
            if not interrupted:
                break
        assert at > 20
        ex.synchronize().result()


@every_point
def test_an_interrupted_loop_has_made_its_calls_up_to_some_point_and_no_others(stride):
    def loop(names, statements):
        for step in range(statements):
            if step % 3 == 0:
                names["x"] = names["x"] * 3 + step
            elif step % 3 == 1:
                names["x"][1:] += names["x"][:-1]
            else:
                names["x"][0] = step
        return names["x"].tolist() if isinstance(names["x"], np.ndarray) else None

    prefixes = [loop({"x": np.arange(3)}, statements) for statements in range(8)]
    limits = {replay: {"LEAST_CALLS": 1, "FEWEST_CALLS": 0}, calls: {"WARM_UP": 0}}
    with interpreted(0, 2, limits=limits) as (ex, network):
        network.flakiness = 0
        loop({"x": ex.shard(np.arange(3))}, 7)
        for at in itertools.count(0, stride):
            names = {"x": ex.shard(np.arange(3))}
            interrupted = interrupt(lambda: loop(names, 7), at)  # noqa: B023
            assert np.asarray(names["x"]).tolist() in (prefixes if interrupted else prefixes[-1:])
            if not interrupted:
                break
        assert at > 100
        assert ex._stream.replayer._templates
        names.clear()
        gc.collect()
        assert ex.stats().result().live_tensors == 0
        ex.synchronize().result()
