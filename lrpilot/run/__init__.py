"""A training run: its settings, its processes, its files and its machines."""
