"""Returns and losses, as pure functions of time-major [T, N] rollouts."""
