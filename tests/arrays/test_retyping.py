"""Views that see a buffer in another dtype."""

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._ops.manipulation import part, reinterpret
from tests.support.device import assert_same_bits, sample
from tests.support.interpreter import interpreted

VIEWS = {
    "same size": ("int32", (5, 6), ..., "uint32"),
    "stepped": ("int32", (5, 6), np.s_[::-1, ::2], "uint32"),
    "narrower": ("int64", (5, 6), np.s_[1:, 2:], "int16"),
    "wider": ("int16", (5, 12), np.s_[::2], "int64"),
    "off its boundary": ("int16", (5, 12), np.s_[:, 1:9], "int64"),
    "in an odd buffer": ("uint8", (3, 3), np.s_[:1, :2], "int16"),
    "empty": ("int16", (5, 12), np.s_[:0], "int64"),
}


@pytest.fixture
def three():
    with interpreted(workers=3) as (ex, network):
        network.flakiness = 0
        yield ex
        ex.synchronize().result()


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("case", VIEWS)
def test_a_write_through_either_dtype_shows_in_the_other(three, case, axis):
    given, shape, key, wanted = VIEWS[case]
    host = sample(given, shape)
    x = (three.create_dn_tensor(host) if axis is None else three.shard(host, axis)) + 0
    for base, view in (x, reinterpret("view", x[key], wanted)), (host, host[key].view(wanted)):
        before = base + 1
        view += 259
        base *= 3
        results = before, base, view
        if base is x:
            actual = [*map(np.asarray, results)]
    for ours, theirs in zip(actual, results, strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    ("key", "message"),
    [((0, 0, ...), "needs an axis"), (np.s_[:, ::2], "contiguous"), (np.s_[:, :3], "multiple")],
)
def test_another_item_size_has_numpys_conditions(three, key, message):
    with pytest.raises(tr.UsageError, match=message):
        reinterpret("view", three.zeros((4, 4), dtype="int32")[key], "int64")


def test_the_known_range_of_one_dtype_spares_no_index_of_another_its_check(three):
    x, index = three.zeros(4), three.create_dn_tensor(np.ones(2, np.uint8))
    with pytest.raises(tr.OpError, match="257"):
        np.asarray(x[reinterpret("view", index, "int16")])


def test_the_parts_of_a_complex_tensor_are_views_that_may_overlap_it(cpu_ex):
    host = sample("complex64", (5, 3))
    z = cpu_ex.shard(host)
    re, im = (part("part", z, imaginary) for imaginary in (False, True))
    re[...], host.real = im[::-1], host.imag[::-1]
    z[1:], host[1:] = im[:-1], host.imag[:-1].copy()
    assert_same_bits(np.asarray(z), host)


def test_a_row_that_moves_in_a_loop_keeps_its_place_in_another_dtype(three):
    z = three.zeros((50, 2), dtype="complex64")
    for row in range(50):
        part("part", z[row], True)[...] = row
        reinterpret("view", z[row], "float32")[0] = -row
    assert_same_bits(np.asarray(z), (np.arange(50)[:, None] * [-1 + 1j, 1j] + 0).astype("complex64"))
