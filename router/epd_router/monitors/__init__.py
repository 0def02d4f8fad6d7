"""Monitors check the engines in the background: that they run, and that bytes cross between them."""
