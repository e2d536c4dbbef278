"""The tags of DSML."""

MARK = "｜DSML｜"
OPEN_BLOCK = f"<{MARK}function_calls>"
CLOSE_BLOCK = f"</{MARK}function_calls>"
OPEN_INVOKE = f"<{MARK}invoke "
CLOSE_INVOKE = f"</{MARK}invoke>"
OPEN_PARAMETER = f"<{MARK}parameter "
CLOSE_PARAMETER = f"</{MARK}parameter>"
