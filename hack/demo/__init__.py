"""`make demo` and `make demo-cluster`: one question about a picture, through encoder, prefill and decode."""
