"""What a user gets from an install outside the checkout. `make package` installs it, and runs these."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorrelay_workers.actors.ray_internals import OLDEST
from tests.support.sandbox import Sandbox

ROOT = Path(__file__).parents[2]
TYPED = """
import tensorrelay as tr

with tr.Executor(workers=2) as ex:
    x = ex.create_dn_tensor(shape=(2, 3), dtype="float32")
    reveal_type(x.shape)
    reveal_type(ex.workers[0].index)
    reveal_type(tr.KernelQuery)
    tr.Executor(workers="two")
"""


@pytest.fixture(scope="module")
def venv():
    return Path(os.environ["TENSORRELAY_TEST_INSTALLED"], ".venv")


@pytest.fixture
def run(venv, tmp_path):
    """Runs a command in a user's project, whose modules have the names of our source roots."""
    for name in "workers", "executor":
        (tmp_path / f"{name}.py").write_text(f'raise SystemExit("the user\'s {name}.py was imported")\n')
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    (tmp_path / ".venv").symlink_to(venv)
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "TENSORRELAY_", "PYTHONPATH", "MYPYPATH", "VIRTUAL_ENV"))
    }
    # With "local", the job does not join a `ray start` of this machine's.
    environment |= {"TENSORRELAY_CACHE_DIR": str(tmp_path / "cache"), "RAY_ADDRESS": "local"}

    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def test_it_holds_every_source_file_and_nothing_else(venv):
    (record,) = venv.glob("lib/*/site-packages/tensorrelay-*.dist-info/RECORD")
    names = {line.partition(",")[0] for line in record.read_text().splitlines()}
    installed = {name for name in names if ".dist-info/" not in name and not name.endswith(".pyc")}
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "executor", "workers"]
    paths = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    sources = {path.partition("/")[2] for path in paths if (ROOT / path).exists()}
    assert installed == sources | {"../../../bin/tensorrelay"}
    assert {Path(name).suffix for name in installed} >= {".c", ".h", ".cu", ".cuh", ".typed"}


@pytest.mark.parametrize(
    "command",
    [
        [".venv/bin/tensorrelay"],
        # With -m, the user's folder comes first on the path of the driver and of every worker.
        [
            Path(sys.executable).with_name("uv"),
            "run",
            "--no-sync",
            "--offline",
            "python",
            "-m",
            "tensorrelay",
        ],
    ],
    ids=["plain", "under uv run"],
)
def test_it_runs_the_search_job_beside_a_users_own_workers_and_executor(run, tmp_path, command):
    random = np.random.default_rng(0)
    corpus, queries = (random.standard_normal((rows, 16), np.float32) for rows in (1001, 5))
    np.save(tmp_path / "corpus.npy", corpus)
    np.save(tmp_path / "queries.npy", queries)
    run(*command, "run", "search", "corpus.npy", "queries.npy", "--workers=2", "--device=cpu")
    with np.load(tmp_path / "hits.npz") as hits:
        np.testing.assert_array_equal(hits["indices"], np.argsort(-queries @ corpus.T)[:, :10])


def test_it_runs_on_the_oldest_ray_quietly_and_leaves_no_process(venv):
    with Sandbox(extras=True) as sandbox:
        environment = sandbox.environment()
        offline = ROOT / "tests" / "support" / "offline"
        environment["PYTHONPATH"] = os.pathsep.join(map(str, [venv.parent / "oldest-ray", offline]))
        command = [venv / "bin" / "python", Path(__file__).with_name("on_oldest_ray.py")]
        done = subprocess.run(command, cwd=sandbox.folder, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, "{}.{}.0\n".format(*OLDEST)), done.stderr
        assert "Warning" not in done.stderr
        sandbox.require_only()


def test_help_answers_without_importing_ray(run):
    done = run(".venv/bin/python", "-X", "importtime", ".venv/bin/tensorrelay", "--help")
    assert "Usage: tensorrelay" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tensorrelay.cli" in imported
    assert "ray" not in imported


def test_a_users_mypy_sees_the_types(run, tmp_path):
    (tmp_path / "mine.py").write_text(TYPED)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", ".venv/bin/python"]
    shape, index, query, error, summary = run(*mypy, "mine.py", status=1).stdout.splitlines()
    assert shape.replace("builtins.", "").endswith('"tuple[int, ...]"')
    assert index.replace("builtins.", "").endswith('"int"')
    assert "tensorrelay_workers.kernels.registry.KernelQuery" in query
    assert 'Argument "workers" to "Executor" has incompatible type "str"' in error
    assert summary.startswith("Found 1 error")
