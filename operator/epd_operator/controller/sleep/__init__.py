"""Puts engines to sleep and wakes them: the planner picks the pods and the time, and the executor calls vLLM."""
