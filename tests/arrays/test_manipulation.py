import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorrelay as tr
from tensorrelay._ops.concatenation import PARTS_AN_OP
from tests.support.twins import check, dtypes, examples, shapes, twins


@examples(20)
@given(data=st.data(), dtype=dtypes, shape=shapes(0, 4))
def test_views_agree_with_numpy_and_share_their_buffer(ex, data, dtype, shape):
    x, host = twins(data, ex, dtype, shape)
    order = [axis - data.draw(st.sampled_from([0, len(shape)])) for axis in range(len(shape))]
    new = data.draw(st.integers(-len(shape) - 1, len(shape)))
    for name, argument in [
        ("permute_dims", data.draw(st.permutations(order))),
        ("broadcast_to", (2, *(3 if extent == 1 else extent for extent in shape))),
        ("expand_dims", new),
        ("expand_dims", (0, -1)),
        ("squeeze", None),
        ("squeeze", tuple(axis for axis, extent in enumerate(shape) if extent == 1)[:1]),
    ]:
        view = getattr(tr, name)(x, argument)
        assert view.token is x.token
        check(ex, view, getattr(np, name)(host, argument))


def test_reshape_copies_only_when_it_must_or_is_told_to(ex):
    host = np.arange(6.0).reshape(2, 3)
    x = ex.create_dn_tensor(host)
    view, copy, forced = tr.reshape(x, (3, -1)), tr.reshape(x, 6, copy=True), tr.reshape(x.T, (6,))
    ex.memcpy(x, -host)
    check(ex, view, -host.reshape(3, 2))
    check(ex, copy, host.ravel())
    check(ex, forced, host.T.ravel())


@examples(25)
@given(
    data=st.data(), dtype=dtypes, shape=shapes(), lengths=st.lists(st.integers(0, 3), min_size=1, max_size=3)
)
def test_concat_and_stack_agree_with_numpy(ex, data, dtype, shape, lengths):
    axis = data.draw(st.integers(0, len(shape) - 1))
    pairs = [twins(data, ex, dtype, (*shape[:axis], length, *shape[axis + 1 :])) for length in lengths]
    tensors, hosts = zip(*pairs, strict=True)
    check(ex, tr.concat(tensors, axis=axis - len(shape)), np.concatenate(hosts, axis))
    tensors, hosts = zip(*[twins(data, ex, dtype, shape[1:]) for _ in lengths], strict=True)
    check(ex, tr.stack(tensors, axis), np.stack(hosts, axis))


def test_concat_promotes_as_numpy_does_and_flattens_with_no_axis(ex):
    hosts = [np.array([[-1, 2]], "int8"), np.array(200, "uint8"), np.array([0.5], "float16")]
    check(ex, tr.concat([*map(ex.create_dn_tensor, hosts)], None), np.concatenate(hosts, None))


def test_a_list_too_long_for_one_op_is_joined_in_order(ex):
    x = ex.arange(2 * PARTS_AN_OP + 3)
    check(ex, tr.stack([*x[::-1]]), np.arange(x.shape[0])[::-1])


MISTAKES = {
    "must name each of its axes once": lambda x: tr.permute_dims(x, (0, 0)),
    r"x is \(2, 3\), which does not broadcast to \(3,\)": lambda x: tr.broadcast_to(x, 3),
    "over the limit": lambda x: tr.broadcast_to(x, (2**47, 2, 3)),
    "without a copy": lambda x: tr.reshape(x.T, -1, copy=False),
    "6 elements, which do not fill": lambda x: tr.reshape(x, 5),
    "the result has axes -3 to 2": lambda x: tr.expand_dims(x, 3),
    "each can be new once": lambda x: tr.expand_dims(x, (0, -4)),
    "axis 1 has size 3": lambda x: tr.squeeze(x, -1),
    "one tensor or more": lambda x: tr.concat([]),
    "a list or tuple": lambda x: tr.concat(x, 0),
    r"arrays\[1\] must be a DenseTensor": lambda x: tr.stack([x, np.ones((2, 3))]),
    "agree on every axis but 0": lambda x: tr.concat([x, x.T]),
    r"arrays\[1\] is \(2,\)": lambda x: tr.concat([x, x[:, 0]], 1),
    r"shape \(\) has no axis 0": lambda x: tr.concat([x[0, 0]]),
    "Did you mean tr.concat": lambda x: tr.stack([x, x[:1]]),
    r"Copy a tensor with .to\(0\)": lambda x: tr.concat([x, x.to(1)]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_the_call(cpu_ex, message):
    with pytest.raises(tr.UsageError, match=message):
        MISTAKES[message](cpu_ex.zeros((2, 3)))
