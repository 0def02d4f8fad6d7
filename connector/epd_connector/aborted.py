"""Names the error with which an engine's middleware tells the router that a request was aborted."""

ABORTED_TYPE = "RequestAbortedError"
"""The `type` of an error in OpenAI's shape, whether it is a response's body or the last event of a stream."""
