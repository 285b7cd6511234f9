"""Whatever the bytes, a decoder gives a sound value or a UsageError."""

import contextlib

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrelay_workers.protocol import canonical, messages
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.messages import Batch, Message, Report
from tensorrelay_workers.protocol.signature import READ, Operand, Signature

SIGNATURE = Signature(
    "copy", (Operand("src", READ, 0, Layout("int8", (2, 3), (-3, 1), 3, 6)),), {"op": "add"}
)
INSTRUCTION = (1, (2, 3), (1.5,), (), 0, 4)
BATCH = messages.encode_batch(Batch(False, [(0, 5, 0, None)], [5], [msgpack.packb(INSTRUCTION)]), [])
REPORT = messages.encode(Report(3, [1, 2], [], [], [4]))
DECODERS = {
    "signature": (Signature.unpack, SIGNATURE.pack()),
    "batch": (lambda data: messages.decode(Batch, data), BATCH),
    "report": (lambda data: messages.decode(Report, data), REPORT),
    "message": (
        lambda data: messages.decode(Message, data),
        messages.encode(Message(7, 1, -3, [0], [b"data"])),
    ),
    "canonical": (lambda data: canonical.unpack(data, "value"), canonical.pack({"a": [1, {"b": b"c"}]})),
}

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.text(max_size=4)
    | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=20,
)


# Where, what goes in, and how many bytes go out.
edits = st.tuples(st.integers(0, 255), st.binary(max_size=2) | values.map(msgpack.packb), st.integers(0, 2))


def damaged(data, edits):
    for position, inserted, removed in edits:
        at = position % (len(data) + 1)
        data = data[:at] + inserted + data[at + removed :]
    return data


def test_messages_survive_the_round_trip_with_their_attachments():
    assert Signature.unpack(SIGNATURE.pack()) == SIGNATURE
    assert messages.decode(Batch, BATCH) == (False, ((0, 5, 0, None),), (5,), (INSTRUCTION,))
    payload = object()
    assert messages.decode(Report, messages.encode(Report(0, [], [(1, payload)], [], []))).results == (
        (1, payload),
    )


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(edits, min_size=1, max_size=3) | st.binary(max_size=40) | values.map(msgpack.packb))
def test_damaged_input_is_refused_or_sound(damage):
    # Drawing takes far longer than decoding, so each example serves every decoder.
    for name, (decode, sample) in DECODERS.items():
        with contextlib.suppress(UsageError):
            value = decode(damaged(sample, damage) if isinstance(damage, list) else damage)
            for operand in value.operands if name == "signature" else ():
                low, high = operand.layout.span
                assert operand.layout.size == 0 or 0 <= low < high <= operand.layout.capacity


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: b"\x91" * 100_000 + b"\x00", "nested more than"),
        (lambda: b"\xdd\xff\xff\xff\xff", "not valid msgpack"),
        (lambda: b"\xc6\x7f\xff\xff\xff", "not valid msgpack"),
        (lambda: b"\xdd\x00\x0f\x00\x00" * 200_000, "nested more than|not valid msgpack"),
        (lambda: bytes(messages.MAX_MESSAGE_BYTES + 1), "over the limit of"),
    ],
)
def test_oversized_and_deeply_nested_input_is_refused_by_a_stated_limit(name, make, text):
    with pytest.raises(UsageError, match=text):
        DECODERS[name][0](make())


@pytest.mark.parametrize(
    "layout",
    [
        ("int8", (7,), (1,), 0, 6),
        ("int8", (2,), (-1,), 0, 6),
        ("int4", (), (), 0, 1),
        ("int8", (1,) * 33, (1,) * 33, 0, 1),
    ],
)
def test_a_signature_that_leaves_its_buffer_or_the_limits_is_refused(layout):
    with pytest.raises(UsageError, match="within their buffers"):
        Signature.unpack(canonical.pack(("copy", [("src", READ, 0, layout)], {})))


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.text(max_size=3), values, max_size=5))
def test_canonical_bytes_do_not_depend_on_the_order_of_a_map(mapping):
    assert canonical.pack([mapping]) == canonical.pack((dict(reversed(mapping.items())),))
