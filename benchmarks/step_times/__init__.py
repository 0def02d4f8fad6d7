"""This fits the estimated step times to aisimulate's measured tables, and checks them. `check.run` gives the table."""
