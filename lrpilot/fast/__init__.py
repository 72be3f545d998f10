"""An exact rewrite that speeds up convolutions on small feature maps."""

from lrpilot.fast.conv import SmallMapConv
from lrpilot.fast.rewrite import accelerate

__all__ = ["SmallMapConv", "accelerate"]
