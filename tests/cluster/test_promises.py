import asyncio
from types import SimpleNamespace

import pytest

import tensorrelay as tr
from tensorrelay._cluster.promises import Promises
from tensorrelay_workers.actors.relay import RelayActor
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Plain, Stored


async def test_a_result_that_arrives_after_its_token_failed_is_not_kept(monkeypatch):
    relay, calls, arrival = RelayActor(), [], asyncio.Future()

    def call(then, method, *args):
        calls.append(asyncio.create_task(method(*args)))
        calls[-1].add_done_callback(lambda _: then(None, None))

    promise = SimpleNamespace(remote=lambda number: asyncio.create_task(relay.promise(number)))
    handle = SimpleNamespace(promise=promise, hold=relay.hold, keep=relay.keep, drop=relay.drop)
    monkeypatch.setattr(Promises, "_start", lambda _: handle)
    promises, held = Promises(call), asyncio.Event()

    ref = promises.make(1)
    promises.hold(1, Stored(arrival), lambda *_: held.set())
    promises.keep(1, Failure.cancelled(1, "read"))
    with pytest.raises(tr.OpCancelledError):
        await ref
    arrival.set_result(Plain("large"))
    await held.wait()
    await asyncio.gather(*calls)
    assert not relay._held
    assert not relay._answers
