"""Trains the small DeepSeek-V3.2 test model that docs/test-model.md describes."""
