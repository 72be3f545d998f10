"""A wide, cheap, seeded family of training tasks, for controllers that must transfer."""

from lrpilot.family.draw import draw_task

__all__ = ["draw_task"]
