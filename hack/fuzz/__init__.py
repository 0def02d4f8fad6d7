"""Coverage-guided fuzzing of the parsers that this project wrote.

Every other module here is a target. Its `run(data)` raises when the parser breaks a promise, and its optional `SEEDS`
are inputs to start from. A target does not import atheris, so that tests can call it too.
"""
