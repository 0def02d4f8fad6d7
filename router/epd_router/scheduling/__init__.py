"""Scheduling chooses a request's engines. It is pure: it has no I/O, no clock and no state of its own."""
