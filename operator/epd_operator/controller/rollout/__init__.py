"""Which pool gets the latest spec, and when."""
