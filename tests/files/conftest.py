import pytest

from tensorrelay._api import devices
from tensorrelay_workers.files import stored, tensors
from tests.support.interpreter import interpreted


@pytest.fixture(autouse=True)
def _small_pieces_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 150)
    monkeypatch.setattr(stored, "TILE_BYTES", 200)
    monkeypatch.chdir(tmp_path)


def _simulated(workers, monkeypatch):
    with interpreted(0, workers, checked=False) as (ex, _):
        monkeypatch.setattr(devices, "innermost", lambda: ex._stream)
        yield ex
        ex.synchronize().result()


@pytest.fixture(params=[1, 2, 3])
def each(request, monkeypatch):
    yield from _simulated(request.param, monkeypatch)


@pytest.fixture
def two(monkeypatch):
    yield from _simulated(2, monkeypatch)
