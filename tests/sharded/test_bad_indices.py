"""An index that is out of range fails as it does on one worker, wherever the operands lie."""

import itertools

import numpy as np
import pytest

import tensorrelay as tr
from tests.sharded.test_expressions import put
from tests.support.interpreter import interpreted

HOST = np.arange(42.0).reshape(7, 6)
OPS = {
    "gather of empty rows": (lambda x, at: x[:, :0][at], "axis 0 of size 7"),
    "gather of empty columns": (lambda x, at: x[:0][:, at], "axis 1 of size 6"),
    "assignment to empty rows": (lambda x, at: put(x[:, :0], at, 1), "axis 0 of size 7"),
    "addition to empty rows": (lambda x, at: tr.scatter_add(x[:, :0], at, 1.0), "axis 0 of size 7"),
    "flat take": (tr.take, "axis 0 of size 42"),
}


def placed(ex, values, how):
    if how == "dense":
        return ex.create_dn_tensor(values)
    return ex.replicate(values) if how is None else ex.shard(values, how)


@pytest.mark.parametrize("name", OPS)
def test_a_bad_index_in_a_tensor_fails_its_op(name):
    work, where = OPS[name]
    for table, index in itertools.product([0, 1, None, "dense"], [0, None, "dense"]):
        with interpreted(0, 3) as (ex, _):
            result = work(placed(ex, HOST, table), placed(ex, np.array([0, 1, 99, 2]), index))
            with pytest.raises(tr.OpError, match=f"index 99 is out of range for {where}"):
                np.asarray(result)


def test_a_bad_flat_index_on_the_host_fails_at_the_call(many):
    with pytest.raises(IndexError, match="index -43 is out of range for axis 0 of size 42"):
        tr.take(many.shard(HOST, 1), [3, -43])
