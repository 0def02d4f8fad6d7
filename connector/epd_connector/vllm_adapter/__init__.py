"""This package holds all the code that imports vLLM or depends on its classes."""
