"""What the cases cannot show of linalg and fft: what travels, where results lie, and a GPU's path."""

import contextlib
import warnings

import numpy
import pytest

import tensorrelay as tr
import tensorrelay.numpy as np
from tensorrelay._ops import bind, triangular
from tensorrelay_workers.backends.library.on_numpy import OnNumpy
from tests.support.interpreter import interpreted

random = numpy.random.default_rng(0)


@pytest.fixture
def three():
    with interpreted(0, 3, checked=False) as (ex, _):
        yield ex


@contextlib.contextmanager
def sending_at_most(ex, nbytes):
    before = ex.stats().result().sent_bytes
    yield
    ex.synchronize().result()
    assert ex.stats().result().sent_bytes - before <= nbytes


def assert_close(ours, theirs):
    for each, expected in zip(ours, theirs, strict=True):
        numpy.testing.assert_allclose(numpy.asarray(each), expected, atol=1e-10)


def factors(np, a, b):
    linalg = np.linalg
    return [
        *linalg.qr(a),
        *linalg.svd(a, False),
        *linalg.svd(a.T, False),
        *linalg.lstsq(a, b),
        linalg.norm(a, 2),
    ]


def test_a_tall_matrix_stays_where_it_is_and_its_factors_have_lapacks_signs(three, monkeypatch):
    monkeypatch.setattr(OnNumpy, "piece_size", 200)
    a, b = random.normal(size=(6000, 5)), random.normal(size=6000)
    split = three.shard(a), three.shard(b)
    with sending_at_most(three, a.nbytes / 20):
        found = factors(np, *split)
    assert_close(found, factors(numpy, a, b))
    assert [each.axis for each in found[:8]] == [0, None, 0, None, None, None, None, 1]


@pytest.mark.parametrize("axis", [0, 1])
def test_cholesky_and_triangular_solves_need_only_blocks_whole(three, monkeypatch, axis):
    a = random.normal(size=(120, 120))
    a, b = a @ a.T + 120 * numpy.eye(120), a[0]
    monkeypatch.setattr(triangular, "BLOCK", 35)
    monkeypatch.setattr(bind, "LARGE_BYTES", a.nbytes // 3)
    with warnings.catch_warnings(action="error"):
        factor = np.linalg.cholesky(three.shard(a, axis))
        with sending_at_most(three, a.nbytes / 10):
            x = np.linalg.solve_triangular(factor.T, np.linalg.solve_triangular(factor, b, lower=True))
    assert_close([factor, x], [numpy.linalg.cholesky(a), numpy.linalg.solve(a, b)])
    assert (factor.axis, x.axis) == (0, None)
    with pytest.warns(tr.PerformanceWarning, match="inv: a worker needs the whole"):
        np.linalg.inv(factor)


def test_a_split_stack_of_matrices_moves_nothing(three):
    a = random.normal(size=(6, 4, 4))
    stack = three.shard(a)
    with sending_at_most(three, 0):
        found = [np.linalg.inv(stack), *np.linalg.slogdet(stack), np.fft.fft2(stack)]
    assert_close(found, [numpy.linalg.inv(a), *numpy.linalg.slogdet(a), numpy.fft.fft2(a)])


def test_a_transform_takes_one_all_to_all_and_a_long_line_three(three, monkeypatch):
    a, line = random.normal(size=(30, 58)), random.normal(size=900) + 1j
    monkeypatch.setattr(bind, "LARGE_BYTES", 1000)
    x, y, crossing = three.shard(a), three.shard(line), line.nbytes * 2 / 3
    with warnings.catch_warnings(action="error"):
        with sending_at_most(three, 2 * crossing):
            back = np.fft.irfft2(np.fft.rfft2(x))
        with sending_at_most(three, 3 * crossing):
            spectrum = np.fft.fft(y)
    assert_close([back, spectrum], [a, numpy.fft.fft(line)])
    assert (back.axis, spectrum.axis) == (0, 0)


def routines(np, a):
    gram = a.T @ a
    spectrum = np.fft.rfft2(a)
    return [*np.linalg.qr(a), np.linalg.cholesky(gram), np.linalg.solve(gram, a.T), np.fft.irfft(spectrum)]


def test_workers_give_numpys_answers_also_in_a_replay(ex):
    a = random.normal(size=(12, 4))
    x = ex.shard(a)
    with ex.capture() as graph:
        found = routines(np, x)
    graph.replay(2).result()
    assert_close(found, routines(numpy, a))
    assert_close([np.linalg.solve_triangular(found[1], found[1])], [numpy.eye(4)])


@pytest.mark.parametrize(
    "compute", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve_triangular(a, a)]
)
def test_a_singular_matrix_fails_its_result_with_numpys_error(ex, compute):
    result = compute(ex.replicate(numpy.zeros((3, 3))))
    with pytest.raises(
        np.linalg.LinAlgError, match=r"(Singular|definite).*\n  in .*test_distributed"
    ) as raised:
        numpy.asarray(result)
    assert isinstance(raised.value, tr.OpError)
