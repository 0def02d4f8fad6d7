"""Entries, the embeddings in them and the journal: whole they come back, and damaged they are a miss."""

import json
import struct

import pytest
from hack.fuzz import disk_entry, disk_journal
from hack.fuzz.disk_entry import ITEM_SIZES, NAMESPACE, embeddings_in, sealed, unsealed
from hack.fuzz.disk_journal import CHANGE, NEW, OLD, OTHER, survive, with_changes
from hypothesis import example, given, settings
from hypothesis import strategies as st

from epd_connector.encoder.disk_cache import as_safetensors
from epd_connector.encoder.store import EncoderOutput
from epd_connector.transport.messages import Item

SEEDED = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@st.composite
def damaged(draw, whole):
    """The bytes with a few bits flipped, and cut short or made longer."""
    data = bytearray(whole)
    for place, bits in draw(st.dictionaries(st.integers(0, len(whole) - 1), st.integers(1, 255), max_size=3)).items():
        data[place] ^= bits
    return bytes(data[: draw(st.none() | st.integers(0, len(whole)))]) + draw(st.just(b"") | st.binary())


@st.composite
def outputs(draw):
    item = Item(draw(st.integers(1, 9)), draw(st.integers(1, 9)), draw(st.sampled_from(sorted(ITEM_SIZES))))
    size = item.rows * item.width * ITEM_SIZES[item.dtype]
    return EncoderOutput(item, memoryview(draw(st.binary(min_size=size, max_size=size))))


@SEEDED
@given(st.lists(st.binary(), max_size=4))
@example([bytes(range(251)) * 5000, b"", b"behind more than one piece"])
def test_an_entry_gives_its_parts_in_a_row_and_only_under_its_name(parts):
    file = sealed(*parts)
    assert unsealed(file) == b"".join(parts)
    assert unsealed(file, NAMESPACE.name(b"another item")) is None


def test_an_entry_that_is_cut_or_changed_anywhere_is_corrupt():
    file = sealed(b"the content")
    for place in range(len(file)):
        assert unsealed(file[:place]) is None
        assert unsealed(file[:place] + bytes([file[place] ^ 0x80]) + file[place + 1 :]) is None


@SEEDED
@given(st.binary(), st.data())
def test_a_damaged_entry_never_gives_bytes(content, data):
    whole = sealed(content)
    file = data.draw(damaged(whole))
    assert unsealed(file) == (content if file == whole else None)


@SEEDED
@given(outputs(), st.data())
def test_embeddings_come_back_whole_or_fill_their_shape_or_are_corrupt(output, data):
    content = b"".join(as_safetensors(output))
    assert embeddings_in(unsealed(sealed(content))) == output
    assert embeddings_in(content[: data.draw(st.integers(0, len(content) - 1))]) is None
    embeddings_in(unsealed(sealed(data.draw(damaged(content)))))


def header(**changes):
    return json.dumps({"embeddings": {"dtype": "U8", "shape": [2, 3], "data_offsets": [0, 6]} | changes}).encode()


@pytest.mark.parametrize(
    "text",
    [
        header()[:-1],
        header().replace(b"U8", b"\xd8\xcb"),
        header(dtype="C64"),
        header(dtype="F32"),
        header(shape=[2, 4]),
        header(data_offsets=[1, 7]),
        b'{"more":' + b"[" * 100_000,
    ],
    ids=range(7),
)
def test_a_header_that_does_not_describe_the_values_is_corrupt(text):
    assert embeddings_in(struct.pack("<Q", len(header())) + header() + bytes(6))
    assert embeddings_in(struct.pack("<Q", len(text)) + text + bytes(6)) is None


@SEEDED
@given(st.data())
def test_a_folder_goes_on_storing_whatever_happens_to_its_journal(data):
    changes = b"".join(data.draw(st.lists(st.sampled_from(disk_journal.CHANGES), max_size=4)))
    assert NEW in survive(lambda journal: data.draw(damaged(with_changes(journal, changes))))


@pytest.mark.parametrize("kind", [b"+", b"=", b"-"])
@pytest.mark.parametrize("size", [1 << 20, 1 << 63])
def test_a_damaged_size_in_the_journal_costs_neither_entries_nor_room(kind, size):
    assert survive(lambda journal: with_changes(journal, CHANGE.pack(kind, OTHER.encode(), size))) == {OLD, NEW}


@pytest.mark.parametrize("target", [disk_entry, disk_journal])
def test_the_fuzzers_seeds_pass(target):
    for seed in target.SEEDS:
        target.run(seed)
