"""Reading checkpoints, one rank's share at a time."""
