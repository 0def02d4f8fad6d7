"""One module for each kind of request: where its media is, whether it can be split, and what each stage gets."""
