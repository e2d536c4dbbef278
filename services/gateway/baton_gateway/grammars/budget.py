"""Bounds the gateway's work on the schemas and grammars of one request."""

from baton_core.errors import RequestError
from baton_gateway.threads import stop_if_abandoned

MOST_PARTS = 50_000  # a part is a subschema, or work that takes about as long
MOST_CHARACTERS = 4 << 20


class OverBudgetError(RequestError):
    def __init__(self, limit: str) -> None:
        super().__init__(f"The request's schemas or grammar are above the limit of {limit}.")


class Budget:
    def __init__(self) -> None:
        self._parts = 0.0
        self._characters = 0

    def spend(self, parts: float) -> None:
        stop_if_abandoned()
        self._parts += parts
        if self._parts > MOST_PARTS:
            raise OverBudgetError(f"{MOST_PARTS} parts")

    def write(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MOST_CHARACTERS:
            raise OverBudgetError(f"{MOST_CHARACTERS} characters, once written out for a worker")
