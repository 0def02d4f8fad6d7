"""This package is the middleware that runs in vLLM's API server."""
