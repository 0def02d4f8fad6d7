"""What the suites share: real engines, a real cluster, and waiting for conditions."""
