"""Where a replay runs its kernels, on a clock that only they move."""

from functools import partial
from types import SimpleNamespace

import pytest

from tensorrelay_workers.runtime import replay
from tensorrelay_workers.runtime.recording import Kernels, Traffic
from tensorrelay_workers.runtime.scheduler import Scheduler

ITERATIONS, QUICK_ITERATIONS = 40, 10
INTERVALS = pytest.mark.parametrize(
    "until", [None, (0, 0, ("bool", (), (), 0, 1))], ids=["long intervals", "intervals of one iteration"]
)


class Rig:
    """Stands for all that is around one worker's replay of a kernel and a message."""

    takes, tracer, launches = (True, True), None, 0

    def __init__(self, slow):
        self.slow, self.seconds, self.calls, self.natively = slow, 0.0, 0, 0

    def now(self):
        return self.seconds

    def kernel(self, times):
        self.calls += times
        self.seconds += 1 if self.calls in self.slow else 1e-6

    def count(self, collective, nbytes):
        pass

    def lend(self, collective, borrower):
        borrower(None)

    def run(self, way, wiring):
        deadline = self.seconds + way.seconds
        while way.iteration < way.end:
            if way.at == 0:
                self.natively += 1
                self.kernel(1)
            way.iteration, way.at = way.iteration + way.at, 1 - way.at
            if self.seconds >= deadline:
                return


def run(rig, until):
    """Gives how many kernels ran off the loop."""
    rig.backend = SimpleNamespace(asynchronous=False, download=lambda *_: False)
    mover = SimpleNamespace(run=lambda *_: (), breathe=lambda: ())
    script = SimpleNamespace(launches=1, collectives=1, sent=0, rank=0, members=[0])
    stages = [Kernels(rig.kernel, 1e-6, "a site"), Traffic((), (), {}, 0, ())]
    recording = SimpleNamespace(
        stages=stages, express=rig, sent_natively=lambda way: 0, blocks=[None], on_device=None
    )
    op = SimpleNamespace(args=(1, ITERATIONS, until), collective=1, cancellation=None)
    running = replay.Replay(
        rig,
        rig,
        rig,
        SimpleNamespace(mover=mover),
        None,
        partial(Scheduler(rig.now).share, 1),
        script,
        recording,
        op,
    )
    return len([job() for job in running.run(list, print)])


@INTERVALS
def test_a_kernel_that_becomes_slow_leaves_the_loop(until):
    rig = Rig(slow=range(QUICK_ITERATIONS + 1, ITERATIONS + 1))
    assert run(rig, until) == ITERATIONS - QUICK_ITERATIONS - 2
    assert (rig.calls, rig.natively) == (ITERATIONS, QUICK_ITERATIONS)


@INTERVALS
def test_one_hiccup_does_not_keep_a_replay_out_of_the_native_loop(until):
    rig = Rig(slow=[QUICK_ITERATIONS])
    assert run(rig, until) == 0
    assert (rig.calls, rig.natively) == (ITERATIONS, ITERATIONS - 2)
