"""What a waiting executor asks of a real head, judged by the scheduler of Ray's own autoscaler."""

import functools
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.cluster_utils import Cluster
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind
from ray.experimental.internal_kv import internal_kv_get_gcs_client

import tensorrelay as tr
from tensorrelay._cluster import connection
from tests.support.gates import eventually
from tests.support.nodes import NODE
from tests.support.sandbox import Sandbox, in_child

pytestmark = pytest.mark.slow

# As on GCP and Azure, no node type declares its memory.
CLOUD = {
    "cpu": {"CPU": 8},
    "ssd": {"CPU": 4, "ssd": 1},
    "gpu": {"CPU": 8, "GPU": 2, "accelerator_type:T4": 1},
}


@pytest.fixture(scope="module")
def child():
    with Sandbox() as sandbox:
        yield sandbox.child()


@functools.cache
def cluster():
    """A head that takes no workers."""
    with connection.quiet():
        made = Cluster()
        made.add_node(include_dashboard=False, **NODE | {"num_cpus": 0})
        ray.init(address=made.address, logging_level=logging.ERROR)
    return made


def kubernetes():
    path = Path(__file__).parents[2] / "deploy" / "kuberay" / "raycluster.yaml"
    _, resource = yaml.safe_load_all(path.read_text())
    resource["metadata"]["namespace"] = "default"
    types = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    return {name: each["resources"] for name, each in types.items() if each["max_workers"]}


def launches(node_types):
    """How many nodes of each type the autoscaler would start now."""
    state = get_cluster_resource_state(internal_kv_get_gcs_client())
    running = {"instance_type": "running", "status": Instance.RAY_RUNNING, "node_kind": NodeKind.HEAD}
    node_types = node_types | {"running": {}}
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={
            name: NodeTypeConfig(name, 0, 8, resources=each) for name, each in node_types.items()
        },
        gang_resource_requests=list(state.pending_gang_resource_requests),
        current_instances=[
            AutoscalerInstance(str(at), node, Instance(instance_id=str(at), **running))
            for at, node in enumerate(state.node_states)
        ],
    )
    reply = ResourceDemandScheduler().schedule(request)
    return Counter({each.instance_type: each.count for each in reply.to_launch})


def groups():
    return [row for row in ray.util.placement_group_table().values() if row["state"] != "REMOVED"]


@contextmanager
def waiting(**options):
    """An executor starts within it, and is then made to give up."""
    cluster()
    with ThreadPoolExecutor() as thread:
        starting = thread.submit(tr.Executor, start_timeout=100, **options)
        try:
            yield
        finally:
            while not starting.done():
                # The first is the workers'. The executor must remove any other itself.
                for row in groups():
                    if row["name"].endswith("-1"):
                        ray.util.remove_placement_group(ray.util.get_placement_group(row["name"]))
    assert "removed its placement group" in str(starting.exception())
    assert not groups()


def grows(node_types, options, expected):
    with waiting(**options):
        eventually(lambda: launches(node_types) == expected, 20)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"workers": 4, "device": "cuda"}, {"gpu": 2}),
        ({"workers": 8, "gpus_per_worker": 0.25, "accelerator_type": "T4"}, {"gpu": 1}),
        ({"workers": 3, "resources": {"ssd": 1}}, {"ssd": 3}),
        ({"workers": 4}, {"cpu": 1}),
    ],
)
def test_a_node_type_that_declares_no_memory_grows(child, options, expected):
    types = CLOUD if "ssd" in expected else {name: CLOUD[name] for name in ("cpu", "gpu")}
    child.run(grows, types, options, expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"workers": 3, "accelerator_type": "H100"}, {"h100": 3}),
        ({"workers": 3, "device": "cuda"}, {"gpu": 3}),
        ({"workers": {"cuda": 2, "cpu": 2}}, {"gpu": 2}),
    ],
)
def test_the_shipped_raycluster_grows_the_group_that_suits(child, options, expected):
    child.run(grows, kubernetes(), options, expected)


@in_child
def test_cpu_workers_ask_for_nodes_until_their_memory_fits_and_mixed_ones_then_for_their_gpus():
    """It comes last, as it adds nodes. Each holds 16 workers."""
    with waiting(workers={"cuda": 4, "cpu": 20}):
        for _ in range(2):
            eventually(lambda: launches({"cpu": CLOUD["cpu"]}) == {"cpu": 1}, 20)
            with connection.quiet():
                cluster().add_node(**NODE)
        eventually(lambda: launches(CLOUD) == {"gpu": 2} and len(groups()) == 1, 20)
