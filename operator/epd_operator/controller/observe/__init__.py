"""Reads the state of a cluster from its workloads, pods and routers, and writes nothing."""
