"""The supervised start of a controller: sweeps of the family's tasks, and a fit to them."""
