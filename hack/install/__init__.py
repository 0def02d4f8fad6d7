"""Installs the project and its test rig. It runs before anything is installed, on the standard library alone."""
