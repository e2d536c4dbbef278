"""Where sessions and responses are stored: in Redis, or in memory."""
