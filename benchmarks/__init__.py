"""`make bench`: each figure beside a peer's from the same run."""
