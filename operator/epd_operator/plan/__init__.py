"""This package works out each pool's transfers, ports, volumes, resources and flags, for rendering and the checks."""
