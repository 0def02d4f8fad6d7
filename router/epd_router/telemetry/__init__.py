"""Telemetry is what the router tells of itself: headers, metrics and the log. No decision reads it."""
