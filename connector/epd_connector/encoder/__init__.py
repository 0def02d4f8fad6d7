"""This package moves embeddings from an encoder to the engines that prefill and decode."""
