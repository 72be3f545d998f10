"""`Pilot`'s step: its direction, decay and averaging. Nothing here knows of the controller."""
