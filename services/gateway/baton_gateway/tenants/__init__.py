"""The callers that share a mesh: their keys, and their limits."""
