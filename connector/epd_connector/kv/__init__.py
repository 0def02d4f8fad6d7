"""KV pages, from a prefill engine to a decode engine."""
