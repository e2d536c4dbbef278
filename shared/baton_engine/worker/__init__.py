"""A worker process: its start-up and its step loop."""
