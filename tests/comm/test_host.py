"""The loop on which the channels run."""

import threading

from tensorrelay_workers.actors.host import RayHost


def test_a_timer_fires_however_little_of_its_time_is_left_when_the_loop_goes_to_sleep():
    crashes, done = [], threading.Event()
    host = RayHost({}, crashes.append)

    def tick(left):
        host.post(int)
        host.later(left % 200 * 2e-7, done.set if left == 0 else lambda: tick(left - 1))

    host.post(lambda: tick(10_000))
    try:
        assert done.wait(20)
    finally:
        host.stop(5)
    assert not crashes
