import pytest

from tests.support.cuda.gpu import Gpu
from tests.support.cuda.rig import DEVICES, opened


@pytest.fixture(params=DEVICES)
def cuda(request):
    """The back end on the double, and under `-m gpu` on a real GPU."""
    with opened(request.param) as backend:
        yield backend


@pytest.fixture
def gpu():
    return Gpu()


@pytest.fixture
def doubled(gpu):
    """The back end on the double alone, for tests that look inside `gpu`."""
    with opened("cuda-double", gpu=gpu) as backend:
        yield backend
