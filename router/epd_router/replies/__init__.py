"""An engine's answer, whole or as a stream of events, cleaned of what only engines should see."""
