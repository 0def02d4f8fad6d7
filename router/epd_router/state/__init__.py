"""This is what the router remembers between requests: endpoints, work in flight, caches and transfers."""
