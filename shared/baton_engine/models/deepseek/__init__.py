"""DeepSeek-V3.2, and V3, V3.1, R1 and Kimi-K2, which are the same model without the indexer."""
