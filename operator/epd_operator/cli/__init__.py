"""This package is the `epd` command, with one file for each subcommand."""
