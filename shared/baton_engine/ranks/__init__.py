"""The processes of a worker, and what each does with a plan."""
