"""Real vLLM through `epd run`. This is a package so that its engines stop before the next suite starts."""
