"""This package keeps embeddings and KV cache on disks. docs/storage-format.md describes its files."""
