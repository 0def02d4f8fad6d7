"""Which engines serve a request."""
