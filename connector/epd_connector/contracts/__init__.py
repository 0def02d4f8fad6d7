"""This package holds what the operator, the router and the connector share. Nothing here needs torch or vLLM."""
