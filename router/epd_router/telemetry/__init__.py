"""What the router tells of itself: headers, metrics and the log."""
