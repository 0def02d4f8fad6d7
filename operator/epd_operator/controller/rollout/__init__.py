"""This package decides which pool gets the latest spec, and when."""
