"""What the environments and the scheduler share: from readings of a run to its controls."""
