"""Steers real GPU workers to one path, on one card."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray


def _ask(ex, function):
    actors = [queue.peer.actor for queue in ex._stream.client.pool.queues]
    return ray.get([actor.__ray_call__.remote(function, at) for at, actor in enumerate(actors)], timeout=60)


def steer(ex, cards):
    """Has the workers forget their paths, and believe that they are on these cards."""

    def apply(actor, index):
        os.environ.update(NCCL_HOSTID=f"card-{cards[index]}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        actor._worker._paths.forget(index)

    ex.synchronize().result(60)
    _ask(ex, apply)


def paths(ex):
    """For each set of workers, the name of its path, the reason, and the bytes that it has carried."""
    found = {}
    for own in _ask(ex, lambda actor, _: actor._figures()["gpu_paths"]):
        for each in own:
            *_, sent = found.get(workers := tuple(each["workers"]), (0,))
            found[workers] = each["path"], each["why"], sent + each["sent_bytes"]
    return found


def be_patient(ex):
    """On a busy machine a vote may be late, and a collective would then rightly go through the host."""

    def apply(*_):
        from tensorrelay_workers.runtime import meeting

        meeting.VOTE_SECONDS = 0.5

    _ask(ex, apply)


@contextmanager
def always_late(ex):
    """No commit succeeds within it. Gives a list that gains how many communicators each worker made."""

    def start(actor, _):
        from tensorrelay_workers.runtime.meeting import Meeting

        def commit(*_):
            yield from ()

        backend, actor.patches = actor._worker._backend, ExitStack()
        actor.patches.enter_context(mock.patch.object(Meeting, "commit", commit))
        actor.patches.enter_context(mock.patch.object(backend, "communicator", wraps=backend.communicator))

    def stop(actor, _):
        with actor.patches:
            return actor._worker._backend.communicator.call_count

    made = []
    _ask(ex, start)
    try:
        yield made
    finally:
        made += _ask(ex, stop)
