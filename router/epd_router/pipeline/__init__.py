"""One request's way through encode, prefill and decode, and what it does when one of them fails."""
