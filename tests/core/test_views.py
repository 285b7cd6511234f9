"""Views have the elements that NumPy's have."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import tensorrelay as tr
from tensorrelay._ir import layouts
from tensorrelay_workers.protocol.layout import Layout


def positions(layout):
    grids = np.indices(layout.shape, sparse=True)
    steps = sum(grid * stride for grid, stride in zip(grids, layout.strides, strict=True))
    return np.broadcast_to(layout.offset + steps, layout.shape)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.data())
def test_indexing_transposing_and_reshaping_agree_with_numpy(data):
    shape = data.draw(npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6))
    layout, array = Layout.dense("int8", shape), np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for _ in range(2):
        key = data.draw(npst.basic_indices(array.shape, allow_newaxis=True))
        axes = tuple(data.draw(st.permutations(range(np.ndim(array[key])))))
        layout, array = layouts.indexed(layout, key).permute(axes), np.asarray(array[key]).transpose(axes)
        assert layout.is_sound
        np.testing.assert_array_equal(positions(layout), array, strict=True)

    wanted, left = [], array.size
    for _ in range(data.draw(st.integers(0, 3))):
        wanted.append(data.draw(st.sampled_from([n for n in range(1, 7) if left % n == 0])))
        left //= wanted[-1]
    wanted.append(-1)
    try:
        expected = array.reshape(wanted, copy=False)
    except ValueError:
        with pytest.raises(tr.UsageError, match="without a copy"):
            layouts.reshaped("reshape", layout, wanted)
    else:
        np.testing.assert_array_equal(
            positions(layouts.reshaped("reshape", layout, wanted)), expected, strict=True
        )


def test_a_view_shares_its_buffer_and_its_token(ex):
    x = ex.create_dn_tensor(np.zeros((2, 3), "int32"), on=1)
    column, flat = x.T[1], ex.create_dn_tensor(x, shape=(6,), copy=False)
    written = ex.memset(column, 7)
    assert (column.shape, column.strides, column.dtype, column.worker) == ((2,), (3,), np.int32, 1)
    assert column.descriptor.offset == 1
    assert x.token is written
    ex.destroy_dn_tensor(x)
    assert ex.read(flat).result(60).tolist() == [0, 7, 0, 0, 7, 0]
