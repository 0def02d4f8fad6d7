"""This package moves KV pages from a prefill engine's workers to a decode engine's."""
