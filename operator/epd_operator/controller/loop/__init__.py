"""When a pass runs: the leader watches objects into a mirror, and each change queues its cluster."""
