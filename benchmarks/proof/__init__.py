"""The proof of the simulator: the same sessions go to it and to timed engines behind the real router."""
