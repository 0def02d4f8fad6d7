"""How a cluster stands, by its workloads, its pods and its routers' answers. Nothing here writes an object."""
