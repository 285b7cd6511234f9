import contextlib
import io
import struct
import tracemalloc
from pathlib import Path

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorrelay_workers.cache import bundle
from tensorrelay_workers.cache.entry import MAX_BYTES, Entry, MalformedError
from tensorrelay_workers.protocol.errors import UsageError
from tests.cache.rig import entry

fuzz = settings(max_examples=300, deadline=None)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.binary(), inner),
    max_leaves=5,
)


def bundled(*entries):
    bundle.write(file := io.BytesIO(), entries)
    return file.getvalue()


def unbundled(data):
    return list(bundle.read(io.BytesIO(data), "b"))


def damaged(data):
    """Every truncation, every flip of one bit, and a byte too many."""
    yield data + b"\0"
    for at in range(len(data)):
        yield data[:at]
        for bit in range(8):
            yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def test_any_damage_to_an_entry_is_noticed():
    assert Entry.decode(entry().encode()) == entry()
    for data in damaged(entry().encode()):
        with pytest.raises(MalformedError):
            Entry.decode(data)


def test_any_damage_to_a_bundle_is_noticed():
    whole = bundled(entry(0, 5), entry(1, 5))
    assert unbundled(whole) == [entry(0, 5), entry(1, 5)]
    for data in damaged(whole):
        with pytest.raises(UsageError, match=r"^b: "):
            unbundled(data)


@fuzz
@given(st.binary() | values.map(msgpack.packb))
def test_arbitrary_bytes_are_refused(data):
    with pytest.raises(MalformedError):
        Entry.decode(data)
    for start in (
        b"",
        bundle.MAGIC + struct.pack("<II", 1, 1),
        bundle.MAGIC + struct.pack("<III", 1, 1, len(data)),
    ):
        with pytest.raises(UsageError):
            unbundled(start + data)


@fuzz
@given(st.sampled_from(["format", "sha256", "other", *Entry._fields]), values)
def test_a_field_of_any_other_value_never_gives_another_entry(field, value):
    data = msgpack.packb(msgpack.unpackb(entry().encode()) | {field: value})
    with contextlib.suppress(MalformedError):
        assert Entry.decode(data) == entry()


@fuzz
@given(st.integers(0, 500), st.integers(0, 20), st.binary(max_size=20))
def test_a_spliced_bundle_is_refused_or_whole(at, cut, patch):
    whole = bundled(entry(0, 5), entry(1, 5))
    with contextlib.suppress(UsageError):
        assert unbundled(whole[:at] + patch + whole[at + cut :]) == unbundled(whole)


@pytest.mark.parametrize(
    "data",
    [
        b"\xdd\x00\x10\x00\x00" + b"\xc0" * (1 << 20),
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\x81\xa1a" * 100_000,
        msgpack.packb({a: {b: dict.fromkeys("abcdefgh", 0) for b in "abcdefgh"} for a in "abcdefgh"}),
    ],
    ids=["long array", "huge map", "huge binary", "deep", "wide"],
)
def test_a_bomb_is_refused_before_it_takes_memory(data):
    tracemalloc.start()
    try:
        with pytest.raises(MalformedError):
            Entry.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 18
    finally:
        tracemalloc.stop()


def test_a_bundle_is_refused_for_a_stated_length_without_reading_it():
    with pytest.raises(UsageError, match="entry 1 is over the limit"):
        unbundled(bundle.MAGIC + struct.pack("<III", 1, 1, MAX_BYTES + 1))


def test_a_key_cannot_name_a_path():
    with pytest.raises(UsageError, match="malformed key"):
        unbundled(bundled(entry()._replace(key="../" + "a" * 61)))


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(UsageError, match=r"version 2 .* upgrade"):
        unbundled(bundle.MAGIC + struct.pack("<II", 2, 0))


def test_a_version_1_bundle_opens_in_every_release():
    entries = unbundled(Path(__file__).with_name("version-1.bundle").read_bytes())
    assert {(each.name, each.target) for each in entries} == {("fill", "x86_64_v3")}
    assert [each.binary[:4] for each in entries] == [b"\x7fELF"] * 2
