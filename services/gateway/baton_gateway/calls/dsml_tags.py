"""The tags of DSML."""

MARK = "｜DSML｜"
ANY_OPENER = f"<{MARK}"
ANY_CLOSER = f"</{MARK}"
OPEN_INVOKE = f"<{MARK}invoke "
CLOSE_INVOKE = f"</{MARK}invoke>"
OPEN_PARAMETER = f"<{MARK}parameter "
CLOSE_PARAMETER = f"</{MARK}parameter>"

OPEN_V32_BLOCK = f"<{MARK}function_calls>"
CLOSE_V32_BLOCK = f"</{MARK}function_calls>"
OPEN_V4_BLOCK = f"<{MARK}tool_calls>"
CLOSE_V4_BLOCK = f"</{MARK}tool_calls>"


def bare(tag: str) -> str:
    """As a model writes it when it forgets the mark."""
    return tag.replace(MARK, "")
