"""What the cases cannot show of views: what moves, loops, captures and refusals."""

from functools import partial

import numpy
import pytest

import tensorrelay as tr
import tensorrelay.numpy as np
from tensorrelay.numpy.lib.stride_tricks import sliding_window_view
from tests.namespace.table import block


def test_a_diagonal_moves_nothing_and_windows_move_only_edge_rows():
    with block(3) as ex:
        x = np.ones((30, 30))
        np.einsum("ii->i", x)[:] += 1
        assert ex.stats().result().sent_bytes == 0
        means = sliding_window_view(x, (3, 3)).mean((2, 3))
        assert ex.stats().result().sent_bytes == 2 * x[:2].nbytes
        assert float(means[9, 9]) == pytest.approx(4 / 3)


def test_the_views_of_a_row_follow_it_through_a_loop():
    def program(np):
        x, total = np.arange(360.0).reshape(40, 3, 3), np.zeros(2)
        for at in range(40):
            np.einsum("ii->i", x[at])[1:] += np.lib.stride_tricks.sliding_window_view(x[at, 0], 2)[:, 1]
            total += np.diag(x[at], 1)
        return x + total.sum()

    with block(1):
        assert np.array_equal(program(np), program(numpy))


@pytest.mark.parametrize("made", ["before", "within"])
def test_windows_along_a_split_axis_follow_their_base_in_a_graph_and_refuse_a_write(made):
    with block(3) as ex:
        x = np.arange(9.0)
        before = sliding_window_view(x, 2) if made == "before" else None
        with ex.capture() as graph:
            windows = sliding_window_view(x, 2) if before is None else before
            x += 1
        graph.replay(2)
        assert windows[2].tolist() == [4, 5]
        with pytest.raises(tr.UsageError, match="read-only"):
            windows[2] = 0


def test_an_element_of_windows_that_span_workers_is_no_scalar_however_small_they_are():
    with block(3):
        windows = sliding_window_view(np.arange(4, dtype="int8"), 2)
        for view in windows[0], windows[0, 0, ...], windows.reshape(3, 2, 1).shards[1]:
            with pytest.raises(tr.UsageError, match="sliding windows"):
                view += 1
        total = windows[0, 0, ...] + 1
        total[...] = 5
        assert int(total) == 5


def test_the_order_of_memory_is_refused_where_numpys_result_would_have_kept_its_operands(tmp_path):
    numpy.save(tmp_path / "f.npy", numpy.eye(3).T)
    with block(2):
        x = np.zeros((3, 4, 2), order="F")
        results = x + 1, -x * 2, np.copy(x), x.astype(int), np.ones_like(x), x.sum(0), np.sort(x)
        others = np.asarray(numpy.eye(3).T), np.load(tmp_path / "f.npy"), np.eye(3)[:, [0, 1]]
        for y in *results, np.concatenate([x, x]), *others:
            for walk in y.ravel, y.flatten, y.tobytes, partial(y.reshape, -1), partial(np.nditer, y):
                with pytest.raises(tr.UsageError, match='Give the order "C" or "F"'):
                    walk(order="A")
