"""Embeddings, from an encoder to the engines that prefill and decode."""
