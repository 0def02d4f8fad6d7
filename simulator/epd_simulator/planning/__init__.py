"""This package finds the layouts of a number of accelerators that serve the most of a load within its targets."""
