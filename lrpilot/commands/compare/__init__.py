"""`lrpilot compare`: one run of a controller beside the sweeps that it would replace."""
