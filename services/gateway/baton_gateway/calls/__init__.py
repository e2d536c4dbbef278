"""The formats in which models write tool calls. Each is read, written and enforced in one class."""
