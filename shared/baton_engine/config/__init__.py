"""What a worker will run, and whether it fits: all that is known before a weight is read."""
