"""From an Executor's arguments to a driver with its workers up."""

import ray

from tensorrelay._cluster import connection
from tensorrelay._cluster.placement import Node, place
from tensorrelay._cluster.transport import RayTransport
from tensorrelay._core.driver import Driver
from tensorrelay._core.lifetime import Request
from tensorrelay._core.transport import FIRST_LOSS, loss


def launch(request: Request) -> Driver:
    connection.acquire(request.address)
    try:
        placement = place(Node.alive(ray.nodes()), request.workers, request.device)
        transport = RayTransport(request, placement)
    except BaseException:
        connection.release()
        raise
    try:
        peers = transport.start([(index, FIRST_LOSS + index) for index in range(len(placement.seats))])
    except BaseException:
        transport.close()
        raise
    driver = Driver(transport, peers)
    transport.broken = lambda why: driver.close(why, lambda _: loss(FIRST_LOSS - 1, "every worker", why))
    return driver
