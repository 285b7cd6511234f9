import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.base import Backend
from tests.support.cuda.rig import DEVICES, opened


@pytest.fixture(scope="session", params=["cpu", *DEVICES])
def backend(request: pytest.FixtureRequest) -> Backend:
    if request.param == "cpu":
        return open_backend("cpu", threads=2, memory_limit=None)
    # The back end keeps the CuPy that it was opened with, so the double need not stay in its place.
    with opened(request.param) as cuda:
        return cuda
