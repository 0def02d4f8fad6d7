"""Turns an EPDCluster into pods, on Kubernetes or as local processes."""
