"""Models, the paged cache, scheduling, sampling and both ends of the hand-off."""
