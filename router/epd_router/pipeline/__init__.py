"""The pipeline takes a request through encode, prefill and decode, and recovers when one of them fails."""
