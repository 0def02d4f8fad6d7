"""Calling engines over HTTP, and noticing those that hang."""
