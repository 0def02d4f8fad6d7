"""This estimates a model's step times and memory from its config.json and a card's figures."""
