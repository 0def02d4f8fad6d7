"""Routers in front of engines that answer at once, and clients that cost little."""
