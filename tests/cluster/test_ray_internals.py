"""Ray's private names stay in one module, which refuses a Ray that lacks one before anything starts."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tensorrelay_workers.actors import ray_internals

ROOT = Path(__file__).parents[2]
PRIVATE = re.compile(
    r"\bray\.(\w+\.)*(_(?!_)|(experimental|core|internal|worker|state|autoscaler|scripts)\b)"
    r"|get_runtime_context\(\)\.worker\b|\bcontext\.worker\b|\bcore_worker\b|__internal_"
)
ON_ANOTHER_RAY = """
import pkgutil, sys, psutil, pytest, ray
from click.testing import CliRunner
import tensorrelay as tr
from tensorrelay.cli import main

ray.init = lambda *args, **options: sys.exit("Ray was started")
for owner, name, words in [
    ("ray", "__version__", r"Ray 2\\.53\\.0 is too old"),
    ("ray._private.node:Node", "start_api_server", "lacks .*start_api_server"),
    ("ray._private.state:GlobalState", "_connect_and_get_accessor", "lacks .*_connect_and_get_accessor"),
    ("ray.util.metrics:Metric", "_record", "lacks .*_record"),
]:
    with pytest.MonkeyPatch.context() as patch:
        owner = pkgutil.resolve_name(owner)
        patch.setattr(owner, name, "2.53.0") if owner is ray else patch.delattr(owner, name)
        with pytest.raises(tr.UsageError, match=words + '.*pip install "ray>=2.54,'):
            tr.Executor(1)
        status = CliRunner().invoke(main, ["status"], catch_exceptions=False)
        assert (status.exit_code, "pip install" in status.stderr) == (1, True)
assert not psutil.Process().children()
"""


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            texts = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            texts = [ast.unparse(node)] * isinstance(node, ast.alias | ast.Attribute | ast.Constant)
        yield from filter(PRIVATE.search, texts)


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray import _raylet",
        "from ray.experimental.internal_kv import internal_kv_get_gcs_client",
        "ray.get_runtime_context().worker.mode",
        "mock.patch('ray._private.node.Node')",
    ],
)
def test_a_private_name_is_recognised_however_it_is_reached(source):
    assert list(private_names(source))


def test_no_other_module_uses_a_private_name_of_rays():
    paths = [path for top in ("executor", "workers", "deploy") for path in (ROOT / top).rglob("*.py")]
    sources = {path: text for path in paths if re.search(r"\bray\b", text := path.read_text())}
    assert [path.name for path, text in sources.items() if any(private_names(text))] == ["ray_internals.py"]


def test_an_old_ray_or_one_that_lacks_a_name_is_refused_before_anything_starts():
    done = subprocess.run([sys.executable, "-c", ON_ANOTHER_RAY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_package_asks_for_the_rays_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = "{}.{}".format(*ray_internals.OLDEST)
    assert f"ray>={oldest}" in project["dependencies"]
    assert project["optional-dependencies"]["cluster"] == [f"ray[default]>={oldest}"]
    assert "\nray=={}.{}.".format(*ray_internals.NEWEST_TESTED) in (ROOT / "constraints.txt").read_text()
