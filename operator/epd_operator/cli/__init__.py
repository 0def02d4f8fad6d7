"""What the subcommands of `epd` do, but for `run`, which is in `local`."""
