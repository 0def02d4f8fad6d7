"""Flow control decides whether a request is served at once, waits or is refused."""
