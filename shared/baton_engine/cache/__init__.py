"""The paged cache: its description, its tensors, and the accounting of its pages."""
