"""This package is the `epd` command."""
