"""The work in flight, by which the operator scales the pools."""
