"""What a worker and a grammar process say to each other."""

from msgspec import Struct


class Fork(Struct, tag=True):
    """Followed by a socket, on which the new process sends its first `Reply`."""


class Compile(Struct, tag=True):
    grammar: str


class Masks(Struct, tag=True):
    drafts: list[int]


class Advance(Struct, tag=True):
    tokens: list[int]


Command = Fork | Compile | Masks | Advance


class Reply(Struct):
    pid: int = 0
    cpu_seconds: float = 0  # since the process began
    masks: list[bytes] = []
    finished: bool = False
    error: str | None = None
