"""The paged cache: its description and its tensors."""
