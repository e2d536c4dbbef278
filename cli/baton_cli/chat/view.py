"""Shows a reply as it comes."""

from collections import Counter
from typing import Self

from rich.console import Console

from baton_cli.client.reply import Reply
from baton_cli.client.terminal import plain


class View:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._shown = Counter[str]()  # characters of each part
        self._last: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._last:
            self._console.out()

    def update(self, reply: Reply) -> None:
        self._extend("reasoning", "[reasoning] ", reply.reasoning, "dim italic")
        self._extend("text", "", reply.text, "none")
        for index, call in enumerate(reply.calls):
            self._extend(f"call {index}", "[call] ", f"{call.name} {call.arguments}", "cyan")

    def show_speed(self, reply: Reply) -> None:
        facts = [f"{reply.length} tokens", f"first after {reply.first_token_seconds:.2f} s"]
        if reply.seconds_per_token:
            facts.append(f"then {1 / reply.seconds_per_token:.1f} a second")
        if reply.prompt_tokens:
            facts.append(f"{reply.cached_tokens} of {reply.prompt_tokens} prompt tokens cached")
        if reply.finish_reason == "length":
            facts.append("cut by the token limit")
        self._console.out(f"[{', '.join(facts)}]", style="dim")

    def _extend(self, part: str, heading: str, whole: str, style: str) -> None:
        whole = whole.strip()  # space at the end is shown once something follows it
        if new := whole[self._shown[part] :]:
            if part != self._last:
                new = ("\n" if self._last else "") + heading + new
            self._shown[part] = len(whole)
            self._last = part
            self._console.out(plain(new), style=style, end="")
