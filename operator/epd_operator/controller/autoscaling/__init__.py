"""Scales the pools that have `autoscaling`: the planner decides on a count, and the executor supplies its inputs."""
