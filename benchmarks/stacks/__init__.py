"""One resource's model, served three ways: by one plain vLLM, by vLLM's own E/P/D example, and by `epd run`."""
