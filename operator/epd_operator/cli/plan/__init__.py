"""`epd plan` says whether to split a model, and into how many engines. Only this package imports the simulator."""
