"""This package adapts the transfer of embeddings to vLLM's EC connector interface."""
