"""The networks in training: what they are, what they train on, and how they take steps."""
