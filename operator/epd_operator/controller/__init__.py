"""Keeps each EPDCluster's children and status as its spec says."""
