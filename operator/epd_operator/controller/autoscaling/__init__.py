"""How many engines run, and whether they are awake."""
