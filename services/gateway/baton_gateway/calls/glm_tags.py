"""The tags of GLM's calls."""

OPEN_CALL = "<tool_call>"
CLOSE_CALL = "</tool_call>"
OPEN_KEY = "<arg_key>"
CLOSE_KEY = "</arg_key>"
OPEN_VALUE = "<arg_value>"
CLOSE_VALUE = "</arg_value>"
