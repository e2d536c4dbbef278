"""The tags of DSML."""

MARK = "｜DSML｜"
OPEN_BLOCK, CLOSE_BLOCK = f"<{MARK}function_calls>", f"</{MARK}function_calls>"
OPEN_INVOKE, CLOSE_INVOKE = f"<{MARK}invoke ", f"</{MARK}invoke>"
OPEN_PARAMETER, CLOSE_PARAMETER = f"<{MARK}parameter ", f"</{MARK}parameter>"
