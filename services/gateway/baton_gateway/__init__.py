"""The gateway. `service` starts it, and `gateway` leads each request through these in turn:

api        HTTP and gRPC
dialects   each API's fields, to one `request` and back from `events`
planning   a request to tokens and `constraints`, by the `model`'s formats
routing    to the workers
output     their tokens to `events`

`families` says which of the `prompts`, `calls` and `reasoning` formats a model has, `grammars`
writes llguidance's grammars, and `store` keeps sessions and responses.
"""
