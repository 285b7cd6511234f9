from unittest import mock

import numpy as np
import pytest

from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.layout import Layout
from tests.support import device
from tests.support.device import READ, WRITE, sample

SIZES = ["int8", "bfloat16", "float32", "uint64"]


def read(backend, block, layout):
    host = backend.download(block, layout)
    backend.fence()()
    return host.copy()


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_is_uploaded_comes_back(backend, dtype):
    for host in (
        sample(dtype, (5, 7)),
        sample(dtype, (7, 10)).T[::-2],
        sample(dtype, ()),
        sample(dtype, (0, 3)),
    ):
        layout = Layout.dense(dtype, host.shape)
        with backend.scratch(layout.nbytes) as block:
            backend.upload(block, layout, host)
            device.assert_same_bits(read(backend, block, layout), host)


def test_transfers_of_a_view_touch_only_its_elements(backend):
    expected = np.zeros((6, 8), np.float32)
    window = expected[4:0:-1, 1::3].T
    window[...] = sample("float32", window.shape)
    with backend.scratch(expected.nbytes) as block:
        backend.clear(block)
        backend.upload(block, device.layout_of(window), window.copy())
        np.testing.assert_array_equal(read(backend, block, device.layout_of(expected)), expected)
        np.testing.assert_array_equal(read(backend, block, device.layout_of(window)), window)


def test_a_copy_with_no_plan_packs_and_unpacks_a_view(backend):
    source, expected = sample("uint16", (6, 8)), np.zeros((6, 8), np.uint16)
    whole, packed = device.layout_of(source), Layout("uint16", (4,), (1,), 3, 48)
    expected[0, 3:7] = expected[2, 1:5] = expected[5:1:-1, 7] = source[1:5, 2]
    with backend.scratch(whole.nbytes) as src, backend.scratch(whole.nbytes) as dst:
        backend.upload(src, whole, source)
        backend.clear(dst)
        backend.copy(dst, packed, src, device.layout_of(source[1:5, 2]))
        for view in expected[2, 1:5], expected[5:1:-1, 7]:
            backend.copy(dst, device.layout_of(view), dst, packed)
        np.testing.assert_array_equal(read(backend, dst, whole), expected)


@pytest.mark.parametrize("nbytes", [0, 1, 1000, (1 << 20) + 1, 5 << 20])
def test_blocks_are_aligned_and_counted(backend, nbytes):
    before = backend.used
    with backend.scratch(nbytes) as block:
        assert block.address % 64 == 0
        assert backend.used == before + nbytes
    assert backend.used == before


def test_a_request_beyond_the_device_is_an_error_that_leaves_it_usable(backend):
    with pytest.raises(OutOfMemoryError, match="requested"):
        backend.allocate(1 << 46)
    backend.free(backend.allocate(64))


@pytest.mark.parametrize("dtype", [*SIZES, "complex128"])
def test_copy_moves_bits_between_any_views(backend, dtype):
    views = [
        lambda a, b: (a, b),
        lambda a, b: (a.T, b),
        lambda a, b: (a[1:, 1:], b[:-1, :-1]),
        lambda a, b: (np.broadcast_to(a[:, :1], a.shape), b),
        lambda a, b: (a[:-1], a[1:]),
        lambda a, b: (a[::-1].T, a),
        lambda a, b: (a, a),
        lambda a, b: (a[2, 3, ...], b[1, 1, ...]),
        lambda a, b: (a[:0], b[:0]),
    ]
    for view in views:
        noise = (sample("uint8", (35, 35 * DTYPES[dtype].itemsize), seed) for seed in (1, 2))
        src, dst = view(*(each.view(DTYPES[dtype]) for each in noise))
        expected = src.tobytes()
        device.run(backend, "copy", {"src": (src, READ), "dst": (dst, WRITE)})
        assert dst.tobytes() == expected


@pytest.mark.parametrize("dtype", SIZES)
def test_fill_writes_the_given_bits_to_any_view(backend, dtype):
    element = bytes(range(0xF1, 0xF1 + DTYPES[dtype].itemsize))
    for cut in (np.s_[...], np.s_[1:4, 3:], np.s_[::-2, ::3], np.s_[2, 2, ...], np.s_[:0]):
        dst = sample(dtype, (5, 37))[cut]
        device.run(backend, "fill", {"dst": (dst, WRITE)}, (int.from_bytes(element, "little"),))
        assert dst.tobytes() == element * dst.size


def test_the_device_is_seldom_asked_for_its_free_memory_while_little_of_that_is_wanted(backend):
    with mock.patch.object(backend, "_available", return_value=1 << 30) as asked:
        assert backend.available(1 << 62) == 1 << 30
        with backend.scratch(1000):
            assert {backend.available(1 << 20) for _ in range(20)} == {(1 << 30) - 1000}
        assert asked.call_count == 1
        asked.return_value = 1 << 28
        assert backend.available(1 << 29) == 1 << 28
        asked.return_value = 1 << 27
        assert [backend.available(1 << 20) for _ in range(100)][-1] == 1 << 27
