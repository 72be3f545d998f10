"""One line that turns lrpilot on in a training library. Each module needs its own library."""
