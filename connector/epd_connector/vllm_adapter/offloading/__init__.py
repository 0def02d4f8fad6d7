"""This package adds the disk store to vLLM's own KV offloading."""
