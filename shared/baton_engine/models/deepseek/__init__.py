"""DeepSeek-V3.2, and V3, V3.1 and R1, which are the same model without the indexer."""
