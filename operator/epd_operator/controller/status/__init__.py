"""This package builds the resource's status from what a reconcile saw. It is pure."""
