"""A GPU's buffers go to pinned memory, and to the spill file once that has taken its share."""

from unittest import mock

import numpy as np
import pytest

from tensorrelay_workers.memory import disk, spill
from tensorrelay_workers.memory.store import Store
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand
from tests.support.cuda.rig import DEVICES, opened

LAYOUT = Layout.dense("int32", (50_000,))
VALUES = np.arange(LAYOUT.size, dtype=np.int32)


def write(store, buffer, values):
    with store.holding([Operand("tensor", WRITE, 0, LAYOUT)], [buffer]) as (block,):
        store.backend.upload(block, LAYOUT, values)


def read(store, buffer):
    with store.holding([Operand("tensor", READ, 0, LAYOUT)], [buffer]) as (block,):
        return store.backend.download(block, LAYOUT)


@pytest.fixture(params=DEVICES)
def backend(request):
    with (
        opened(request.param, memory_limit=3 * LAYOUT.nbytes) as backend,
        mock.patch.object(spill, "_host_share", return_value=4 * LAYOUT.nbytes),
        mock.patch.object(disk, "CHUNK_BYTES", 1 << 16),
    ):
        yield backend


def test_passes_that_write_and_read_more_than_the_device_and_the_host_hold_lose_nothing(backend, tmp_path):
    store, queue = Store(backend, str(tmp_path)), [*range(1, 10)] * 3
    store.spiller.upcoming = queue.copy
    for turn in 0, 100:
        for _ in range(9):
            buffer = queue.pop(0)
            write(store, buffer, VALUES + buffer + turn)
    assert {copy.is_asynchronous for copy in store.copies.values()} == {True, False}
    results = [read(store, queue.pop(0)) for _ in range(9)]
    backend.fence()()
    np.testing.assert_array_equal(results, VALUES + np.arange(101, 110)[:, None])
    for buffer in range(1, 10):
        store.free(buffer)
    backend.give_back()()
    assert (backend.used, store.spiller.file.size, backend.host_memory().idle) == (0, 0, [])


def test_without_spill_dir_the_host_takes_only_its_share(backend):
    store = Store(backend, None)
    for buffer in range(1, 8):
        write(store, buffer, VALUES)
    with pytest.raises(OutOfMemoryError, match=r"Host memory has taken its share.*spill_dir"):
        write(store, 8, VALUES)


def test_a_block_is_lent_for_as_long_as_an_array_over_it_lives(backend):
    block = backend.allocate(LAYOUT.nbytes)
    array = backend.array(block, LAYOUT, writable=True)[1:]
    assert backend.is_shared(block)
    del array
    assert not backend.is_shared(block)
