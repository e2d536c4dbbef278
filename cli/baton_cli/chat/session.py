"""Reads the user's turns, and keeps the conversation."""

import asyncio
import importlib
import secrets
import sys
from contextlib import suppress
from pathlib import Path

from baton_cli.chat.view import View
from baton_cli.client.files import read_json
from baton_cli.client.options import thinking_fields
from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Server
from baton_cli.client.terminal import note
from baton_core.errors import StartupError

_HELP = (
    "/think and /nothink switch reasoning, /retry asks again, /clear forgets, and /quit or Ctrl-D "
    "leaves.\nCtrl-C stops a reply. End a line with \\ to write another."
)


class Session:
    def __init__(self, server: Server, system: str | None, fields: Json) -> None:
        self.has_failed = False  # whether the last request did
        self._server = server
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages: list[Json] = []
        self._unanswered: list[Json] = []  # kept for /retry
        self._id = secrets.token_hex(8)
        self._is_typed = sys.stdin.isatty()

    def run(self) -> None:
        asyncio.run(self._connect())
        if self._is_typed:
            with suppress(ImportError):
                importlib.import_module("readline")  # gives `input` editing and history
            note(f"{self._server.model} at {self._server.url}\n{_HELP}")
        with suppress(EOFError):
            while (line := self._read("> ")).strip() not in ("/quit", "/exit"):
                self._handle_line(line)

    def _handle_line(self, line: str) -> None:
        match line.strip():
            case "":
                pass
            case "/help":
                note(_HELP)
            case "/think" | "/nothink" as switch:
                self._fields |= thinking_fields(switch == "/think")
            case "/clear":
                self._messages = []
                self._unanswered = []
            case "/retry":
                if not self._unanswered and self._messages:
                    roles = [message["role"] for message in self._messages]
                    last = len(roles) - 1 - roles[::-1].index("user")
                    self._unanswered = [self._messages[last]]
                    del self._messages[last:]
                self._converse()
            case _:
                self._unanswered = [{"role": "user", "content": line}]
                self._converse()

    def _converse(self) -> None:
        """Until the model has answered without a call. A turn that fails leaves no trace."""
        while self._unanswered:
            try:
                reply = asyncio.run(self._ask())
            except KeyboardInterrupt:
                note("Stopped. /retry asks again.")
                return
            except StartupError as error:
                self.has_failed = True
                note(f"error: {error}")
                return
            self.has_failed = False
            if reply.finish_reason == "length":
                reply.calls.clear()  # one that was cut would spoil every later request
            self._unanswered.append(reply.as_message())
            for call in reply.calls:
                result = self._read("result> ")
                self._unanswered.append(
                    {"role": "tool", "tool_call_id": call.id, "content": result}
                )
            if not reply.calls:
                self._messages = self._messages + self._unanswered
                self._unanswered = []

    async def _connect(self) -> None:
        async with self._server:
            pass

    async def _ask(self) -> Reply:
        messages = [*self._opening, *self._messages, *self._unanswered]
        body = {"messages": messages, "stream": True, **self._fields}
        async with self._server:
            with View() as view:
                reply = await self._server.generate(body, session=self._id, on_chunk=view.update)
        view.show_speed(reply)
        return reply

    def _read(self, prompt: str) -> str:
        lines: list[str] = []
        while not lines or lines[-1].endswith("\\"):
            try:
                shown = ". " if lines else prompt
                lines.append(input(shown if self._is_typed else "").removesuffix("\r"))
            except KeyboardInterrupt:
                if not self._is_typed:
                    raise
                print()
                lines.clear()
        return "\n".join(line.removesuffix("\\") for line in lines).removeprefix("\ufeff")


def read_tools(path: Path) -> list[Json]:
    """OpenAI's tools or their bare functions: a list, just one, or a request that has them."""
    content = read_json(path)
    listed = content.get("tools", [content]) if isinstance(content, dict) else content
    if not isinstance(listed, list):
        raise StartupError(f"{path} must hold a list of tools")
    tools = []
    for number, tool in enumerate(listed, 1):
        match tool:
            case {"function": {"name": str()} as function} | ({"name": str()} as function):
                tools.append({"type": "function", "function": function})
            case _:
                raise StartupError(f"{path}: tool {number} is not a function with a name")
    return tools
