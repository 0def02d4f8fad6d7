"""This module defines a stream's journal, from which another engine can continue the stream.

An engine that is sent `JOURNAL_HEADER` puts a mark in front of each event, as a comment line. The router cuts the marks
off and joins them, unread, into the journal. To have the stream continued, it sends another engine the journal and then
the original request as one body, with the journal's length in that header.

The events that follow the last token cannot be resumed in the middle. `CLOSING` comes in front of the first, and the
router passes on either all of them or none.
"""

import re

import msgspec

JOURNAL_HEADER = "x-epd-journal"
MARK_START = b":\x1e"
"""JSON escapes this control character, so generated text cannot pass for a mark."""
MARK = re.compile(MARK_START + rb"([^\n]*\n)")
CLOSING = MARK_START + b"\n"


class Mark(msgspec.Struct, array_like=True):
    """A mark has what an engine needs to write one event again."""

    checksum: int
    """Of the prompt's tokens and of all events up to this one, without their log-probabilities."""
    outputs: list[list[int]] = []
    """The tokens since the last event, in the runs in which vLLM's parsers got them."""
    values: list[str] = []
    """The ids and times that first appear in this event, as JSON."""
    cached: tuple[int | None, int | None] | None = None
    """With the first output: the prompt's tokens that were read from the cache, and those written to it."""

    def encode(self) -> bytes:
        """Return the line without its empty last fields, which most of a journal would otherwise be."""
        fields = [self.checksum, self.outputs, self.values, self.cached]
        return b"%b%b\n" % (MARK_START, msgspec.json.encode(fields if self.values or self.cached else fields[:2]))


def read_journal(journal: bytes) -> list[Mark]:
    """Raise ValueError if it is malformed."""
    return msgspec.json.Decoder(Mark).decode_lines(journal)
