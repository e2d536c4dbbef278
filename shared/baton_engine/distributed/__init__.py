"""Devices, and the groups of ranks that exchange tensors."""
