"""Writes a cluster's children, and never an object or a field that is someone else's."""
