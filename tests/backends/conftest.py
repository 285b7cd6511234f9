import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.base import Backend


@pytest.fixture(scope="session", params=["cpu"])
def backend(request: pytest.FixtureRequest) -> Backend:
    return open_backend(request.param, threads=2, memory_limit=None)
