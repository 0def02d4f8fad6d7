"""The checks of `epd plan`: its search, and its predictions from what a router has learned."""
