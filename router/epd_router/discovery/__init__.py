"""Keeps the roster of engines current. A source that is away leaves the last roster in place."""
