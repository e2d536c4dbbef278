"""What one request may hold, and what all share. Each limit is far above what agents send."""

HEADER_BYTES = 128 << 10  # with the request line
BODY_BYTES = 16 << 20
UPLOAD_BYTES = 128 << 20  # all the bodies that are arriving, or wait to be parsed
SILENCE_SECONDS = 60  # for the headers to arrive, and between two pieces of a body
PIPELINED_REQUESTS = 128  # that wait on one connection
NESTING = 64  # arrays and objects within each other, in any JSON
VALUES = 1 << 20  # in any JSON; a prompt's token ids count
CONTAINERS = 1 << 17  # arrays and objects among those values
KEYS = 3 << 17  # in all those objects; a bias for each token of the largest vocabularies fits
ARGUMENT_BRACKETS = 1 << 18  # in the JSON text of all a conversation's calls
MESSAGES = 20_000
TOOLS = 1024
SCHEMA_BYTES = 256 << 10  # one tool, or the output schema, as JSON
CHOICES = 128  # `n`
SEQUENCES = 1024  # prompts times `n`
RUNNING_WEIGHT = 1 << 21  # of a request's choices at workers, in token ids; the others wait
ECHOED_VALUES = 1 << 22  # prompt tokens and their log-probabilities, over all of a reply's choices
ECHOED_BYTES = 128 << 20  # the prompts' text, likewise
HELD_LOGPROBS = 1 << 22  # of generated tokens and their alternatives, in a reply that is no stream
STOP_STRINGS = 64
STOP_LENGTH = 1024
SESSION_ID_LENGTH = 256
COUNTED_TOKENS = 1 << 20  # in /tokenize, /detokenize and count_tokens
REQUEST_ID_LENGTH = 256
CACHE_SALT_LENGTH = 4096
