"""The sizes of staging buffers. The operator plans a pod's memory from them, so this module imports nothing."""

CHUNK_SIZE = 8 << 20
MAX_LANES = 8
"""Staging is at most this many lanes of two chunks each, however large `buffer_size` is."""
