"""The grid of fleets and loads on which routing is judged. All of it is simulated."""
