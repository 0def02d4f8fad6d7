"""The simulator runs the router's own scheduling code in front of models of vLLM engines and their network."""
