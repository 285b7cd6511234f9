"""Two Ray nodes, each in a network namespace of its own, joined by one link and to nothing else."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ray

from tests.support.gates import eventually

HEAD, SECOND = "198.18.0.1", "198.18.0.2"
UNSHARE = ["unshare", "--net", *["--map-root-user"] * (os.getuid() != 0)]
UNSHARE += ["env", "TENSORRELAY_TEST_NETWORK=198.18.0.0/24"]
"""Starts the sandbox's child, which is the head's machine."""

_IP = shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
# Ray is to sit out a cut, rather than give the node up.
_PATIENT = '{"health_check_failure_threshold": 100}'


def are_available():
    if _IP is None or not (shutil.which("unshare") and shutil.which("nsenter")):
        return False
    return subprocess.run([*UNSHARE, _IP, "link", "add", "type", "veth"], capture_output=True).returncode == 0


class LinkedNodes:
    """The driver is on the head. The nodes have the resources `near` and `far`."""

    def __init__(self, **environment):
        assert subprocess.check_output([_IP, "-o", "link"]).count(b"\n") == 1, "this is not a new namespace"
        # Without this file, a head asks cloud metadata addresses who it is.
        (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        os.environ.update(quiet, RAY_AUTH_MODE="disabled", **environment)
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        eventually(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        self._far = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        _run(_IP, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", holder.pid)
        for prefix, address in ([], HEAD), (self._far, SECOND):
            _run(*prefix, _IP, "address", "add", f"{address}/24", "dev", "wire")
            for device in "lo", "wire":
                _run(*prefix, _IP, "link", "set", device, "up")
        self.address = f"{HEAD}:6379"
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--num-cpus=1"]
        start += ["--object-store-memory=536870912", "--memory=4294967296"]
        head = ["--head", "--include-dashboard=false", f"--system-config={_PATIENT}"]
        _run(*start, *head, f"--node-ip-address={HEAD}", '--resources={"near": 8}')
        second = [f"--address={self.address}", f"--node-ip-address={SECOND}", '--resources={"far": 8}']
        _run(*self._far, *start, *second)
        ray.init(address=self.address, _node_ip_address=HEAD, logging_level=logging.ERROR)

    def set_link(self, *, up):
        _run(*self._far, _IP, "link", "set", "wire", "up" if up else "down")


def _run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
