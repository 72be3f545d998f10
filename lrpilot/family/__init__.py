"""The supervised start of a controller: sweeps of the family's tasks, and a fit to them."""

from lrpilot.renamed import moved_from

__getattr__ = moved_from(__name__)
