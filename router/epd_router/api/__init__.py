"""This package reads and writes the APIs' requests and responses. It does no I/O and knows no engine."""
