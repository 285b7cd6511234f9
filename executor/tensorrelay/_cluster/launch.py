"""From an Executor's arguments to a client with its workers up."""

import contextlib

from tensorrelay._client.client import Client
from tensorrelay._client.request import Request
from tensorrelay._client.transport import FIRST_LOSS, loss
from tensorrelay._cluster import connection
from tensorrelay._cluster.holder import close_with_the_actor
from tensorrelay._cluster.posting import post_driver
from tensorrelay._cluster.reservation import Reservation
from tensorrelay._cluster.transport import RayTransport
from tensorrelay_workers.protocol.errors import UsageError


def launch(request: Request) -> Client:
    request.require_wanted()
    with contextlib.ExitStack() as undo:
        user = object()
        session = connection.acquire(request.address, user)
        undo.callback(connection.release, session, user)
        request.require_wanted()
        reservation = Reservation(request, session)
        undo.callback(reservation.release)
        reservation.reserve()
        with session:
            transport = RayTransport(request, reservation, session, user)
        undo.callback(transport.close)
        peers = transport.start([(index, FIRST_LOSS + index) for index in range(len(reservation.seats))])
        client = Client(transport, peers)
        transport.broken = lambda why: client.close(why, lambda _: loss(FIRST_LOSS - 1, "every worker", why))
        transport.closing = post_driver(transport.name, client, session).withdraw
        with session:
            close_with_the_actor(client, transport.stop)
        if session.ending:  # Perhaps before there was a client to tell.
            raise UsageError("Executor: ray.shutdown() was called while the executor started")
        undo.pop_all()
        return client
