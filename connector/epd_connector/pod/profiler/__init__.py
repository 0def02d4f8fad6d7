"""This package is the half of `epd profile` that runs in a pod, with what the other half must know of it."""

STARTING, STOPPING, SENDING = 60, 900, 1800
"""The most seconds for each."""
