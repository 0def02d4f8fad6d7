"""Monitors work in the background: they check that engines run and bytes cross, and inform the other routers."""
