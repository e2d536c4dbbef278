"""Runs a worker's steps at full size on meta tensors, to find costs and faults without a GPU."""
