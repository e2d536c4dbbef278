"""The HTTP APIs. Each translates its body into a `Request`, and events into its own JSON."""
