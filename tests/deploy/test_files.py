"""The files that need Kubernetes, Docker or other machines: they fit their schemas, and each other."""

import copy
import json
import re
import shlex
import tomllib
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start

from tensorrelay.cli import main
from tensorrelay_workers.comm.sockets import PORTS_VARIABLE, parse_ports

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SCHEMAS = ROOT.parent / "shared" / "data"
KINDS = ("raycluster", "rayjob")
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
CACHE = re.search(r"TENSORRELAY_CACHE_DIR=(\S+)", DOCKERFILE)[1]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
GIB = 1 << 30


def manifest(kind):
    """The claim, and the resource."""
    return list(yaml.safe_load_all((DEPLOY / "kuberay" / f"{kind}.yaml").read_text()))


def launcher():
    return yaml.safe_load((DEPLOY / "launcher.yaml").read_text())


def closed(schema):
    """Kubernetes drops a field that the schema does not name, and Ray lets some through."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
        schema["additionalProperties"] = False
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


def with_schemas():
    yield pytest.param(launcher(), files("ray.autoscaler") / "ray-schema.json", id="launcher")
    # KubeRay's schemas are not ours to ship.
    if SCHEMAS.is_dir():
        for kind in KINDS:
            yield pytest.param(manifest(kind)[1], SCHEMAS / f"kuberay-{kind}.schema.json", id=kind)


def misspellings(node, path=()):
    """Renames each field in turn, in place."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield from misspellings(node[key], (*path, key))
        if isinstance(key, str):
            node[key + "x"] = node.pop(key)
            yield (*path, key)
            node[key] = node.pop(key + "x")


@pytest.mark.parametrize(("document", "schema"), list(with_schemas()))
def test_a_file_fits_its_schema_and_would_not_with_any_field_misspelt(document, schema):
    validator = jsonschema.Draft7Validator(closed(json.loads(schema.read_text())))
    validator.validate(document)
    document = copy.deepcopy(document)
    passed = {path[-2:][0] for path in misspellings(document) if validator.is_valid(document)}
    # These maps take any key, so the other tests read them.
    assert passed <= {"metadata", "rayStartParams", "requests", "limits", "resources", "nodeSelector"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_cluster_has_a_token_gpus_off_its_head_room_for_its_objects_and_a_lasting_cache(kind):
    claim, resource = manifest(kind)
    assert (resource["apiVersion"], resource["kind"].lower()) == ("ray.io/v1", kind)
    assert list(resource["metadata"]) == ["name"]
    cluster = resource["spec"].get("rayClusterSpec", resource["spec"])
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    head, workers = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    assert head["rayStartParams"]["num-cpus"] == "0"

    mounted = []
    for group, image, needs in (
        (head, "cpu", set()),
        *((each, "cuda", {"nvidia.com/gpu"}) for each in workers),
    ):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        assert container["image"] == f"tensorrelay:{VERSION}-{image}"
        limits = container["resources"]["limits"]
        assert container["resources"]["requests"] == limits
        assert set(limits) == {"cpu", "memory", *needs}
        parse_start([f"--{name}={value}" for name, value in group["rayStartParams"].items()])
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted.append({mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]})
        shared = mounted[-1]["/dev/shm"]["emptyDir"]
        assert shared["medium"] == "Memory"
        room, memory = (
            int(size.removesuffix("Gi")) * GIB for size in (shared["sizeLimit"], limits["memory"])
        )
        assert int(group["rayStartParams"]["object-store-memory"]) < room < memory / 2

    assert mounted[0][CACHE]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert not any(CACHE in each for each in mounted[1:])
    security = head["template"]["spec"]["securityContext"]
    assert f":{security['fsGroup']}\n" in DOCKERFILE
    assert security["fsGroupChangePolicy"] == "OnRootMismatch"


def test_every_worker_is_given_a_range_of_ports_that_ray_does_not_use():
    specs = [manifest(kind)[1]["spec"] for kind in KINDS]
    groups = [each for spec in specs for each in spec.get("rayClusterSpec", spec)["workerGroupSpecs"]]
    given = [pair.values() for each in groups for pair in each["template"]["spec"]["containers"][0]["env"]]
    options = launcher()["docker"]["run_options"]
    given += [option.split("=")[1:] for option in options if option.startswith("--env=")]
    assert len(given) == len(groups) + 1
    for name, value in given:
        assert name == PORTS_VARIABLE
        assert parse_ports(value)[0] > parse_start([])["max_worker_port"]


def parse_start(arguments):
    return start.make_context("start", arguments).params


def parse(line):
    """The options of a `tensorrelay GROUP COMMAND`."""
    program, group, name, *arguments = shlex.split(line)
    assert program == "tensorrelay"
    return main.commands[group].commands[name].make_context(name, arguments).params


def test_the_jobs_command_asks_for_the_gpus_that_its_cluster_has():
    job = manifest("rayjob")[1]["spec"]
    options = parse(job["entrypoint"])
    assert options["device"] == "cuda"
    assert options["workers"] == job["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]


def test_the_launcher_takes_its_file_and_starts_a_head_without_workers():
    config = prepare_config(launcher())
    validate_config(config)
    assert config["auth_mode"] == "token"
    head, worker = (
        parse_start(config[f"{role}_start_ray_commands"][-1].removeprefix("ray start ").split())
        for role in ("head", "worker")
    )
    assert (head["head"], head["num_cpus"], head["num_gpus"]) == (True, 0, 0)
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"
    docker = config["docker"]
    assert docker["head_image"] == f"tensorrelay:{VERSION}-cpu"
    assert docker["worker_image"] == f"tensorrelay:{VERSION}-cuda"
    assert docker["head_run_options"][0].endswith(f":{CACHE}")


@pytest.mark.parametrize(("stage", "targets"), [("cpu", ()), ("cuda", ("sm_80", "sm_90"))])
def test_an_image_ends_by_warming_the_cache_as_the_user_that_runs_it(stage, targets):
    assert f"-t tensorrelay:{VERSION}-{stage} " in DOCKERFILE
    lines = re.search(rf" AS {stage}\n(.*?)(\n\n|\n\Z)", DOCKERFILE, re.DOTALL)[1].splitlines()
    user, argument, run = [line for line in lines if not line.startswith("#")][-3:]
    assert user == "USER 1000:1000"
    warm = argument.removeprefix("ARG WARM=").strip('"')
    assert parse(run.removeprefix("RUN ").replace("${WARM}", warm))["targets"] == targets


def test_a_build_is_sent_all_that_it_copies():
    copied = {name for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.M) for name in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)
