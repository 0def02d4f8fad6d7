"""The bounds on staging. The operator plans a pod's memory from them, so this module imports nothing."""

CHUNK_SIZE = 8 << 20
MAX_LANES = 8
"""Staging is at most this many lanes of two chunks each, however large `buffer_size` is."""
LANES_AN_ENGINE = MAX_LANES // 2
"""The most transfers that a rank runs at once with another engine, so that a frozen one holds up only its own."""
