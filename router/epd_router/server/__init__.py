"""The side that clients see: routes, keys, limits, and the answer's way back."""
