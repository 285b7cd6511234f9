"""Two nodes in network namespaces, with and without TLS, whose link is cut and comes back."""

import os
import time

import numpy as np
import psutil
import pytest
import ray

import tensorrelay as tr
from tensorrelay._cluster.survey import Survey
from tensorrelay.cli._checks import CHECKS
from tensorrelay_workers.comm import sockets
from tests.comm.test_edges import forbid_calls
from tests.support import namespaces
from tests.support.certificates import tls_environment
from tests.support.gates import eventually
from tests.support.namespaces import HEAD, SECOND
from tests.support.sandbox import Sandbox, in_child

pytestmark = pytest.mark.slow

LARGE = np.arange(5 << 20, dtype=np.int32)
PORTS = range(20000, 20004)
nodes, kind = None, None


@pytest.fixture(scope="module", params=["tcp", "tls"])
def child(request):
    if not namespaces.are_available():
        pytest.skip("needs network namespaces, and the commands ip, unshare and nsenter")
    with Sandbox() as sandbox:
        secured = (
            tls_environment(sandbox.folder, ["127.0.0.1", HEAD, SECOND]) if request.param == "tls" else {}
        )
        child = sandbox.child(*namespaces.launcher(TENSORRELAY_PORTS=f"{PORTS[0]}-{PORTS[-1]}", **secured))
        child.run(start, request.param)
        yield child


def start(channel):
    global nodes, kind
    nodes, kind = namespaces.LinkedNodes(), channel


def across():
    """An executor with a worker on each node, and their indices: the head's first."""
    ex = tr.Executor(2, device="cpu", placement="spread")
    here = ray.get_runtime_context().get_node_id()
    near, far = sorted(range(2), key=lambda index: ex.workers[index].node != here)
    assert ex.workers[far].node != here
    return ex, near, far


def shown():
    """By `status`: each worker's channel to the driver, and the peers that it reaches through Ray."""
    (seen,) = Survey(namespaces.ADDRESS).executors()
    return [(each["channel"], each["peers_by_ray"]) for each in seen["workers"]]


def is_direct(ex, near, far):
    """Traffic asks for the connections."""
    ex.read(ex.zeros(1, on=near).to(far).to(near)).result(120)
    figures = [queue.peer.actor.__ray_call__.remote(streams) for queue in ex._stream.client.pool.queues]
    channels = [queue.link.describe()[0] for queue in ex._stream.client.pool.queues]
    return (channels[near], channels[far], ray.get(figures)) == ("unix", kind, [{kind}] * 2)


def streams(actor):
    return {stream.connection.kind for stream in actor._channels.to_peers._far._all_streams()}


def our_listeners():
    found = psutil.Process().net_connections("inet")
    return [tuple(each.laddr) for each in found if each.status == "LISTEN" and each.laddr.port in PORTS]


@in_child
def test_nodes_talk_directly_at_their_own_addresses_within_the_range():
    ex, near, far = across()
    with ex:
        eventually(lambda: is_direct(ex, near, far))
        assert ex.call(our_listeners, on=far).result(60) == [(SECOND, PORTS[0])]
        assert ex.call(our_listeners, on=near).result(60) in ([], [(HEAD, PORTS[0])])
        assert not our_listeners()
        for on in near, far:
            ex.call(forbid_calls, True, on=on).result(60)
        pair = [ex.create_dn_tensor(LARGE, on=near)]
        pair.append(pair[0].to(far))
        ex.all_reduce(pair)
        for each in pair:
            np.testing.assert_array_equal(ex.read(each).result(120), 2 * LARGE)
        eventually(lambda: sorted(shown()) == sorted([("unix", []), (kind, [])]))


def count_across_a_cut(seconds):
    ex, near, far = across()
    with ex:
        eventually(lambda: is_direct(ex, near, far))
        workers, link = ex.workers, ex._stream.client.pool.queues[far].link
        before = link.connection
        small, large = ex.zeros(1, dtype="int32", on=near), ex.create_dn_tensor(LARGE, on=near)
        for step in range(400):
            small = (small.to(far) + 1).to(near)
            if step % 100 == 99:
                large = (large.to(far) + 1).to(near)
            if step == 200:
                nodes.set_link(up=False)
        counted = ex.read(small)
        try:
            time.sleep(seconds)
            assert not counted.done()
            if seconds > sockets.SILENCE_SECONDS:
                eventually(lambda: link.describe()[1].startswith("the connection broke"))
        finally:
            nodes.set_link(up=True)
        assert counted.result(120).tolist() == [400]
        np.testing.assert_array_equal(ex.read(large).result(120), LARGE + 4)
        eventually(lambda: is_direct(ex, near, far))
        assert ex.workers == workers
        return link.connection is before


def test_a_short_cut_only_delays(child):
    assert child.run(count_across_a_cut, 1)


def test_a_long_cut_breaks_the_connections_which_are_remade_with_no_op_lost_or_repeated(child):
    assert not child.run(count_across_a_cut, sockets.SILENCE_SECONDS + 1)


@in_child
def test_with_its_ports_taken_a_node_is_reached_through_ray_and_status_and_doctor_say_so():
    class Squatter:
        def __init__(self):
            self.held = [sockets.SystemSockets().listen(SECOND, PORTS) for _ in PORTS]

    squatter = ray.remote(num_cpus=0, resources={"far": 1})(Squatter).remote()
    ray.get(squatter.__ray_ready__.remote())
    ex, near, far = across()
    with ex:
        why = f"every port from {PORTS[0]} to {PORTS[-1]} is taken on {SECOND}"
        moved = ex.create_dn_tensor([1, 2], on=near).to(far)
        assert ex.read(moved).result(120).tolist() == [1, 2]
        # The two workers have a connection all the same, which the far one has made.
        expected = {near: ("unix", []), far: ("ray", [])}
        eventually(lambda: dict(enumerate(shown())) == expected)
        os.environ["RAY_ADDRESS"] = namespaces.ADDRESS
        verdict, text, *_ = CHECKS["cluster"]()
        assert verdict == "warn"
        assert f"The driver reaches worker {far} through Ray: {why}" in text
    ray.kill(squatter)
