"""Data sets as NumPy arrays: the shipped sample, the well-known ones, and users' own files."""

from lrpilot.data.loading import NAMED_DATASETS, load_splits
from lrpilot.data.parts import Part, Splits

__all__ = ["NAMED_DATASETS", "Part", "Splits", "load_splits"]
