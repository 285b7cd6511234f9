import contextlib
import dataclasses

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorrelay_workers.kernels.args import TensorCompilationArg, TensorInputsCompilationArg, line_size
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError

tensors = st.builds(TensorCompilationArg, st.sampled_from([1, 2, 4, 16, 64]), st.none() | st.integers(0, 255))
scales = st.none() | tensors
inputs = st.builds(
    TensorInputsCompilationArg, tensors, scales, tensors, scales, st.sampled_from(list(DTYPES))
)
junk = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["line_size", "alias", "x"]), inner),
    max_leaves=6,
)
EXAMPLE = TensorInputsCompilationArg(
    TensorCompilationArg(4), None, TensorCompilationArg(16, alias=0), TensorCompilationArg(), "int8"
)


def test_the_bytes_are_sorted_maps_with_the_shortest_integers():
    assert EXAMPLE.pack() == (
        b"\x85\xa5dtype\xa4int8"
        b"\xa3lhs\x82\xa5alias\xc0\xa9line_size\x04\xa9lhs_scale\xc0"
        b"\xa3rhs\x82\xa5alias\x00\xa9line_size\x10\xa9rhs_scale\x82\xa5alias\xc0\xa9line_size\x01"
    )


@given(inputs, inputs)
def test_args_round_trip_and_are_equal_exactly_when_their_bytes_are(first, second):
    again = TensorInputsCompilationArg.unpack(first.pack())
    assert {first: "found"}[again] == "found"
    assert (first == second) == (first.pack() == second.pack())


def test_the_order_of_a_map_does_not_matter():
    backwards = msgpack.packb(dict(reversed(msgpack.unpackb(EXAMPLE.pack()).items())))
    assert TensorInputsCompilationArg.unpack(backwards).pack() == EXAMPLE.pack()


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_dynamic_cast_changes_only_the_element_type(dtype):
    cast = EXAMPLE.dynamic_cast(dtype)
    assert cast.dtype == "bfloat16"
    assert cast.dynamic_cast("int8") == EXAMPLE


@pytest.mark.parametrize(
    "make",
    [
        *(lambda size=size: TensorCompilationArg(size) for size in (0, 3, 128, True, 4.0)),
        *(lambda alias=alias: TensorCompilationArg(1, alias) for alias in (-1, "lhs", False)),
        *(
            lambda dtype=dtype: EXAMPLE.dynamic_cast(dtype)
            for dtype in ("clongdouble", None, np.floating, str)
        ),
        lambda: dataclasses.replace(EXAMPLE, lhs=None),
        lambda: TensorInputsCompilationArg.unpack("text"),
        lambda: TensorInputsCompilationArg.unpack(EXAMPLE.pack() + b"\0"),
        lambda: TensorInputsCompilationArg.unpack(b"\x91" * 500 + b"\xc0"),
        lambda: TensorInputsCompilationArg.unpack(b"\xdd\xff\xff\xff\xff"),
    ],
)
def test_bad_args_are_usage_errors(make):
    with pytest.raises(UsageError):
        make()


def test_every_truncation_is_refused():
    for length in range(len(EXAMPLE.pack())):
        with pytest.raises(UsageError):
            TensorInputsCompilationArg.unpack(EXAMPLE.pack()[:length])


@given(st.integers(0, len(EXAMPLE.pack())), st.integers(0, 100), st.binary(max_size=12), st.data())
def test_unpack_gives_sound_args_or_a_usage_error(at, dropped, noise, data):
    good = EXAMPLE.pack()
    fields = msgpack.unpackb(good)
    fields[data.draw(st.sampled_from([*fields, "extra"]))] = data.draw(junk)
    for damaged in (noise, good[:at] + noise + good[at + dropped :], msgpack.packb(fields)):
        with contextlib.suppress(UsageError):
            args = TensorInputsCompilationArg.unpack(damaged)
            assert msgpack.unpackb(args.pack()) == msgpack.unpackb(damaged)


@pytest.mark.parametrize(
    ("itemsize", "offset", "strides", "expected"),
    [
        (4, 0, [1], 4),
        (1, 32, [48, 1], 16),
        (8, 0, [0, 1], 2),
        (2, 4, [8, 1], 4),
        (4, 0, [6, 1], 2),
        (4, 1, [1], 1),
        (4, 0, [2], 1),
        (4, 0, [-1], 1),
        (4, 0, [], 1),
    ],
)
def test_a_line_is_the_widest_that_strides_and_offset_allow(itemsize, offset, strides, expected):
    assert line_size(itemsize, offset, strides) == expected
