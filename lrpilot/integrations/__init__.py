"""One line that turns PilotLR on in a training library. Each module needs its own library."""
