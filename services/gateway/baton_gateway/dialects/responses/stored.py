"""A stored response, put together from its turn and those before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from msgspec.structs import replace
from pydantic import Field

from baton_core.errors import RequestError
from baton_gateway.dialects.base import Fields, Json
from baton_gateway.dialects.responses.items import Item, item_id
from baton_gateway.dialects.responses.records import Turn


class Paging(Fields):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


@dataclass(frozen=True, slots=True)
class StoredResponse:
    id: str
    fields: Json
    input: list[Item]  # all that the model was given, earlier turns included
    output: list[Item]

    @classmethod
    def of(cls, turns: Sequence[Turn]) -> Self:
        fields: Json = {}
        given: list[Item] = []
        output: list[Item] = []
        for turn in turns:
            fields |= turn.changes
            if turn.follows_output:
                given += as_history(output)
            given += turn.input
            output = turn.output
        return cls(turns[-1].id, fields, given, output)

    def json(self) -> Json:
        return {"id": self.id, **self.fields, "output": [item.json() for item in self.output]}

    def input_by_id(self) -> dict[str, Item]:
        """In order. An item that came without an id of its own is named for its position."""
        items: dict[str, Item] = {}
        for place, item in enumerate(self.input):
            if not item.id or item.id in items:
                item = replace(item, id=item_id(self.id, f"in{place}"))
            items[item.id] = item
        return items

    def input_page(self, paging: Paging) -> Json:
        items = self.input_by_id()
        ids = list(items if paging.order == "asc" else reversed(items))
        if paging.after is not None:
            if paging.after not in items:
                raise RequestError(f"{self.id} has no input item {paging.after!r}.", "after")
            ids = ids[ids.index(paging.after) + 1 :]
        page = ids[: paging.limit]
        return {
            "object": "list",
            "data": [items[each].json() for each in page],
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
            "has_more": len(ids) > len(page),
        }


def as_history(output: list[Item]) -> list[Item]:
    """An empty reply is still a turn, and some templates insist that turns alternate."""
    return output or [Item("message")]
