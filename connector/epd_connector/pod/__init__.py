"""This package has the programs that run in a cluster's pods. None of them imports vLLM."""
