import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from tensorrelay_workers.backends import staging
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tests.support import device
from tests.support.device import READ, WRITE

_cuts = basic_indices((5, 6, 4), allow_ellipsis=False).map(lambda cut: (*np.index_exp[cut], ...))


@given(_cuts, _cuts, st.booleans())
def test_views_overlap_exactly_when_they_share_an_element(first, second, transpose):
    names = np.arange(120, dtype=np.int32).reshape(5, 6, 4)
    a, b = names[first], names[second].T if transpose else names[second]
    operands = device.describe("copy", {"src": (a, READ), "dst": (b, WRITE)}).operands
    assert staging.overlaps(*operands) == bool(np.intersect1d(a, b).size)
    if a.size:
        assert staging.coincides(*operands) == np.array_equal(a, b)


def test_an_op_in_place_or_on_interleaved_views_takes_no_temporary(backend, monkeypatch):
    x = device.sample("float32", (64, 64))
    monkeypatch.setattr(backend, "memory_limit", backend.used + x.nbytes)
    device.tensor_op(backend, "add", x, x, x)
    device.tensor_op(backend, "add", x[:, ::2], x[:, ::2], x[:, 1::2])


def test_a_broadcast_input_is_staged_without_its_repeats(backend, monkeypatch):
    x = device.sample("float32", (64, 64))
    monkeypatch.setattr(backend, "memory_limit", backend.used + x.nbytes + x[0].nbytes)
    device.tensor_op(backend, "add", x[3], x, x)


def test_an_op_with_no_room_to_stage_keeps_nothing(backend, monkeypatch):
    x, before = device.sample("float32", (64, 64)), backend.used
    monkeypatch.setattr(backend, "memory_limit", before + 2 * x.nbytes)
    with pytest.raises(OutOfMemoryError):
        device.tensor_op(backend, "add", x.T, x[::-1], x)
    assert backend.used == before
