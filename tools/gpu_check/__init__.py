"""`make gpu-check` and `make gpu-bundle`: all that needs a GPU, on a machine with no network."""
