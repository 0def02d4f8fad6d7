"""Installs the project as a stranger would, and uses it from there."""
