"""What a worker and a grammar process say to each other."""

from msgspec import Struct


class Fork(Struct, tag=True):
    """Followed by a socket, on which the new process sends its first `Reply`."""


class Compile(Struct, tag=True):
    grammar: str


class Advance(Struct, tag=True):
    """Consume the tokens, and then make masks unless `drafts` is None."""

    tokens: list[int]
    drafts: list[int] | None


Command = Fork | Compile | Advance


class Reply(Struct):
    pid: int = 0
    cpu_seconds: float = 0  # since the process began
    consumed: int = 0
    masks: list[bytes] = []
    finished: bool = False
    error: str | None = None
