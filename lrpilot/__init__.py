"""A learning-rate scheduler that is learned by reinforcement learning."""

__version__ = "0.1.0"
