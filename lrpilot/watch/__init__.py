"""Reads and steers an optimizer that somebody else built."""
