"""A wide, cheap, seeded family of training tasks, for controllers that must transfer."""
