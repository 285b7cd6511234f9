"""Two Ray nodes, each in a network namespace of its own, joined by one link and to nothing else."""

import logging
import os
import shutil
import signal
import subprocess
import sys

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from tensorrelay._cluster import connection
from tests.support.gates import eventually

HEAD, SECOND = "198.18.0.1", "198.18.0.2"
ADDRESS = f"{HEAD}:6379"

_IP = shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
_UNSHARE = ["unshare", "--net", *["--map-root-user"] * (os.getuid() != 0)]


def are_available():
    if _IP is None or not (shutil.which("unshare") and shutil.which("nsenter")):
        return False
    return (
        subprocess.run([*_UNSHARE, _IP, "link", "add", "type", "veth"], capture_output=True).returncode == 0
    )


def launcher(**environment):
    """For the sandbox's child, whose namespace is the head's."""
    environment |= {
        "TENSORRELAY_TEST_NETWORK": "198.18.0.0/24",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # So that no process looks for its own address by way of a public one.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    return [*_UNSHARE, "env", *(f"{name}={value}" for name, value in environment.items())]


class LinkedNodes:
    """The driver is on the head. The second node has the resource `far`."""

    def __init__(self):
        assert subprocess.check_output([_IP, "-o", "link"]).count(b"\n") == 1, "this is not a new namespace"
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        eventually(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self._far = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        _run(_IP, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", str(holder.pid))
        self._keepers = []
        for prefix, address in ([], HEAD), (self._far, SECOND):
            _run(*prefix, _IP, "address", "add", f"{address}/24", "dev", "wire")
            for device in "lo", "wire":
                _run(*prefix, _IP, "link", "set", device, "up")
            keeper = subprocess.Popen(
                [*prefix, sys.executable, "-m", __name__, address], stdout=subprocess.PIPE
            )
            self._keepers.append(keeper)
            assert b"up\n" in keeper.stdout
        ray.init(address=ADDRESS, _node_ip_address=HEAD, logging_level=logging.ERROR)

    def set_link(self, *, up):
        _run(*self._far, _IP, "link", "set", "wire", "up" if up else "down")


def _run(*command):
    subprocess.run(command, check=True)


def _keep_node(address):
    shared = {"node_ip_address": address, "num_cpus": 1, "object_store_memory": 512 << 20, "memory": 4 << 30}
    if address == HEAD:
        # Ray is to sit out a cut, rather than give the node up.
        patient = {"health_check_failure_threshold": 100}
        # The servers for metrics would look up this machine's name.
        own = {"_system_config": patient | {"enable_metrics_collection": False}, "no_monitor": True}
        own |= {"gcs_server_port": 6379, "include_dashboard": False}
    else:
        own = {"gcs_address": ADDRESS, "resources": {"far": 8}}
    with connection.quiet():
        _ = Node(RayParams(**shared, **own), head=address == HEAD, ray_init_cluster=address == HEAD)
    print("up", flush=True)
    while True:
        signal.pause()


if __name__ == "__main__":
    _keep_node(sys.argv[1])
