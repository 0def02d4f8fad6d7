"""All that touches vLLM's classes."""
