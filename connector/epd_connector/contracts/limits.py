"""The bounds on host memory. The operator plans a pod's memory from them, so this module imports nothing."""

CHUNK_SIZE = 8 << 20
MAX_LANES = 8
"""Staging is at most this many lanes of two chunks each, however large `buffer_size` is."""
LANES_AN_ENGINE = MAX_LANES // 2
"""The most transfers that a rank runs at once with another engine, so that a frozen one holds up only its own."""
MAX_SPARE_BYTES = 128 << 20
BEYOND_THE_BUFFER = MAX_SPARE_BYTES + (32 << 20)
"""What a rank of the encoder connector may take besides its buffer: pages kept for reuse, staging, and threads."""
