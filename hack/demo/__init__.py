"""`make demo` and `make demo-cluster`: one question about an image, through encoder, prefill and decode."""
