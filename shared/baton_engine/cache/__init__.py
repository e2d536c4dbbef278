"""The paged KV cache: its groups, its description and its tensors."""
