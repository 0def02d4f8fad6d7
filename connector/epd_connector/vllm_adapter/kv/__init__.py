"""This package adapts the transfer of KV pages to vLLM's KV connector interface."""
