"""One user turn with OpenAI's Agents SDK. The conversation is kept in a file between runs."""

import sys
from base64 import b64encode
from pathlib import Path

from agents import Agent, Runner, SQLiteSession, ToolOutputImage, function_tool


@function_tool
def read(path: str):
    """Read a file."""
    if not path.endswith(".png"):
        return Path(path).read_text()
    data = b64encode(Path(path).read_bytes()).decode()
    return ToolOutputImage(image_url=f"data:image/png;base64,{data}")


session = SQLiteSession("conversation", "conversation.db")
print(Runner.run_sync(Agent("Reader", tools=[read]), sys.argv[1], session=session).final_output)
