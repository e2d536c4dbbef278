"""Expert load balancing: counting each expert's tokens, and placing the experts on ranks."""
