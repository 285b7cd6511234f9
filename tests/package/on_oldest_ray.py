"""A user's program that reaches every private name of Ray's that an executor needs. Run in a sandbox."""

import contextlib
import json
import subprocess
import sys
import time

import numpy as np
import psutil
import ray

import tensorrelay as tr


@ray.remote(num_cpus=0)
class Holder:
    def __init__(self):
        self.ex = tr.Executor(1, device="cpu")

    def add(self):
        return self.ex.read(self.ex.ones(3) + 1).result().tolist()

    def leave(self):
        ray.actor.exit_actor()


def groups():
    return [row for row in ray.util.placement_group_table().values() if row["state"] != "REMOVED"]


with tr.Executor(2, device="cpu") as ex:
    holder = Holder.remote()
    x = ex.shard(np.arange(200_000))
    assert ray.get(ex.read(x.shards[0].to(1)).ref)[-1] == 99_999
    assert ray.get(holder.add.remote()) == [2, 2, 2]

    address = ray.get_runtime_context().gcs_address
    status = [sys.executable, "-m", "tensorrelay", "status", "--json", "--address", address]
    executors = json.loads(subprocess.check_output(status))["executors"]
    assert [[worker["state"] for worker in each["workers"]] for each in executors] == [["up"] * 2, ["up"]]

    sockets = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += child.net_connections()
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}

    holder.leave.remote()
    while len(groups()) > 1:
        time.sleep(0.05)
print(ray.__version__)
