"""What one request may hold. Each limit is far above what agents send."""

BODY_BYTES = 16 << 20
NESTING = 64  # arrays and objects within each other, in any JSON
VALUES = 1 << 20  # in any JSON; a prompt's token ids count
CONTAINERS = 1 << 17  # arrays and objects among those values
MESSAGES = 20_000
TOOLS = 1024
SCHEMA_BYTES = 256 << 10  # one tool, or the output schema, as JSON
CHOICES = 128  # `n`
SEQUENCES = 1024  # prompts times `n`
STOP_STRINGS = 64
STOP_LENGTH = 1024
SESSION_ID_LENGTH = 256
COUNTED_TOKENS = 1 << 20  # in /tokenize, /detokenize and count_tokens
