"""One quiet Ray for the whole run, and executors on it that every back end shares its tests through."""

import gc
import logging
import os
from pathlib import Path

import pytest

import tensorrelay as tr
from tests.support import kernels

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORRELAY_CACHE_DIR", str(kernels.folder()))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="session")
def cluster(request):
    """Under `-m gpu` its GPU is the real one. Otherwise it is the double of CuPy, in every worker."""
    import ray

    from tensorrelay._cluster import connection

    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"runtime_env": {"env_vars": {"PYTHONPATH": path}}}
    if not any(item.get_closest_marker("gpu") for item in request.session.items):
        options["num_gpus"] = 1
        options["runtime_env"]["worker_process_setup_hook"] = "tests.support.cuda.install"
    with connection.quiet():
        ray.init(address="local", num_cpus=2, include_dashboard=False, logging_level=logging.ERROR, **options)
    yield ray
    ray.shutdown()


@pytest.fixture(scope="session")
def executors(cluster):
    made = {}

    def of(device):
        if device not in made:
            made[device] = tr.Executor(2, device=device)
        return made[device]

    yield of
    for executor in made.values():
        executor.close()


def _lend(executor):
    yield executor
    # A test that leaves an op hanging, or a failure unseen, fails here.
    executor.synchronize().result(timeout=60)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", id="double"), pytest.param("cuda", id="gpu", marks=pytest.mark.gpu)]
)
def ex(request, executors):
    """Two workers; on CUDA they share one card."""
    yield from _lend(executors(request.param))


@pytest.fixture
def cpu_ex(executors):
    yield from _lend(executors("cpu"))


@pytest.fixture(scope="session")
def gate(cluster):
    """`ref, resolve = gate()`."""
    from tests.support.gates import Gates

    return Gates()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_collection_finish():
    # Modules and collected tests are most of the heap, and every full collection would walk them.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and (skipped := reporter.stats.get("skipped")):
        reporter.write_line(f"\nskipped, which --no-skips forbids: {[report.nodeid for report in skipped]}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
