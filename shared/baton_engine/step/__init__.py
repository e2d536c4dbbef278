"""Running a plan on a device: its inputs, its passes, and the way back to tokens."""
