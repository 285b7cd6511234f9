"""A real cluster on loopback, for a sandbox's child: a head, and a second node that may be killed."""

import contextlib
import logging

import psutil
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorrelay._cluster import connection
from tests.support.gates import Gates

NODE = {"num_cpus": 1, "object_store_memory": 512 << 20, "memory": 4 << 30}
# By default Ray takes some fifteen seconds to notice that a node is gone.
PROMPT_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}


class TwoNodes:
    def __init__(self, checks=PROMPT_CHECKS, **head):
        with connection.quiet():
            self._cluster = Cluster()
            self.head = self._cluster.add_node(include_dashboard=False, _system_config=checks, **NODE, **head)
            self.second = None
            self.restore()
            ray.init(address=self._cluster.address, logging_level=logging.ERROR)
        self.address = self._cluster.address
        self.gate = Gates(scheduling_strategy=NodeAffinitySchedulingStrategy(self.head.node_id, soft=False))

    def restore(self):
        if self.second is None:
            with connection.quiet():
                self.second = self._cluster.add_node(**NODE)

    def kill_second(self):
        """All its processes at once, with no goodbye."""
        node, self.second = self.second, None
        roots = [psutil.Process(info.process.pid) for group in node.all_processes.values() for info in group]
        for process in roots + [child for root in roots for child in root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)


def whole(ex):
    """Waits until every worker, replacements too, answers."""
    ex.stats().result(timeout=120)
    return ex.workers
