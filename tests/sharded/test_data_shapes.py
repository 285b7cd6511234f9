"""Masks, order statistics and sets on split tensors: their answers, what they send, and when they block."""

import asyncio

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._ops import masks, selection
from tests.sharded.test_traffic import sent_by
from tests.support.interpreter import interpreted

TABLE = np.random.default_rng(0).normal(size=(60_000, 2))


@pytest.fixture
def three():
    with interpreted(0, 3, checked=False) as (ex, network):
        network.flakiness = 0
        yield ex


def unevenly(ex, host, cuts):
    parts = np.split(host, cuts)
    return ex.from_shards([ex.create_dn_tensor(part, on=at) for at, part in enumerate(parts)])


def doubled(x):
    x[x > 0] *= 2
    return x


FRUGAL = {
    "rows": (lambda x: x[x[:, 0] > 0], 0),
    "assignment": (doubled, 0),
    "nonzero": (lambda x: np.nonzero(x > 0)[0], 0),
    "cumprod": (lambda x: np.cumprod(np.sign(x), 0), 0.001),
    "searchsorted": (lambda x: np.searchsorted(np.maximum.accumulate(x[:, 0]), [1, 2]), 0.001),
    "histogram": (lambda x: np.histogram(x, 20)[0], 0.01),
    "bincount": (
        lambda x: (tr if isinstance(x, tr.ShardedTensor) else np).bincount(abs(x[:, 0]).astype(int)),
        0.01,
    ),
    "unique": (lambda x: np.unique(x.round(), return_counts=True)[1], 0.01),
    "median": (lambda x: np.median(x), 0.1),
    "percentiles": (lambda x: np.nanpercentile(x, [1, 99], axis=0), 0.2),
}


@pytest.mark.parametrize("name", FRUGAL)
def test_a_split_tensor_is_not_gathered(three, name):
    """A gather would send twice the table."""
    (work, share), x = FRUGAL[name], three.shard(TABLE)
    result, sent, _ = sent_by(three, lambda: np.asarray(work(x)))
    np.testing.assert_allclose(result, work(TABLE.copy()))
    assert sent <= share * TABLE.nbytes


@pytest.mark.parametrize("length", [1, 1 << 30], ids=["selected", "sorted"])
@pytest.mark.parametrize("cuts", [(1000, 2000), (0, 2990)], ids=["even", "uneven"])
def test_order_statistics_are_exact_however_the_values_lie(three, monkeypatch, length, cuts):
    monkeypatch.setattr(selection, "GUESSED_LENGTH", length)
    values, rows = TABLE[:3000, 0], np.arange(3000)
    lines = values, np.sort(values), values.round(), np.where(rows < 1400, np.nan, values), rows * np.nan
    host = np.stack([*lines, np.where(rows % 3, np.inf, values)], 1)
    x, ordered = unevenly(three, host, cuts), np.sort(host, 0)
    for ranks in [0, 2999], [1499, 1500], [1600, 1599, 30], [999, 1000, 2500]:
        found = selection.order_statistics("median", x.T, three.replicate(ranks))
        np.testing.assert_array_equal(np.asarray(found), ordered[ranks].T)


def test_a_selection_stays_where_it_is_unless_it_piles_up(three, monkeypatch):
    x = three.shard(np.arange(90))
    assert [len(part) for part in x[x < 33].shards] == [30, 3, 0]
    monkeypatch.setattr(masks, "PILED_BYTES", 100)
    assert [np.asarray(part).tolist() for part in x[x < 33].shards] == np.arange(33).reshape(3, 11).tolist()


def test_counting_warns_once_on_an_event_loop_and_is_refused_in_a_capture(three):
    x = three.shard(np.arange(6))

    async def twice():
        return x[x > 1].shape, x.nonzero()[0].shape

    with pytest.warns(RuntimeWarning, match="blocks the event loop") as caught:
        assert asyncio.run(twice()) == ((4,), (5,))
    assert [each.filename for each in caught] == [__file__]
    with pytest.raises(tr.UsageError, match="cannot be captured: the shape of its result"), three.capture():
        x[x > 1]


def test_real_workers_of_either_kind_give_numpys_answers(ex):
    host = TABLE[:600].copy()
    x, mask = ex.shard(host), host[:, 0] > 0
    chosen = ex.shard(mask)
    x[chosen], host[mask] = x[chosen][::-1], host[mask][::-1]
    np.testing.assert_array_equal(np.asarray(x), host)
    for axis in 0, 1:
        found = selection.order_statistics("median", x if axis else x.T, ex.replicate([1]))
        np.testing.assert_array_equal(np.asarray(found)[:, 0], np.sort(host, axis).take(1, axis))
    np.testing.assert_array_equal(np.asarray(np.searchsorted([-1.0, 1.0], x)), np.searchsorted([-1, 1], host))
