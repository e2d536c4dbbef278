"""The tools, the reasoning and the output format in effect: a request's own, as the items of its
history have changed them."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Iterable
from itertools import count
from typing import Annotated, Literal, TypeVar

from pydantic import Field, field_validator

from baton_gateway import limits
from baton_gateway.dialects.base import Fields, Json
from baton_gateway.dialects.chat import Reasoning
from baton_gateway.dialects.responses.items import Item
from baton_gateway.dialects.responses.tools import (
    AnyTool,
    Callee,
    ChosenTool,
    HostedTool,
    Tools,
    callees_of,
)
from baton_gateway.request import OutputFormat, Schema


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Schema = Field({"type": "object"}, alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool = True

    def typed(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        has_schema = self.type == "json_schema"
        return OutputFormat("json", self.schema_, strict=self.strict, has_schema=has_schema)

    def describe(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(exclude={"schema_"}) | {"schema": None}  # as Open Responses has it


class TextOptions(Fields):
    format: TextFormat = TextFormat()


class ToolEntry(Fields):
    definition: AnyTool | None = None
    reference: ChosenTool | None = None

    @property
    def is_hosted(self) -> bool:
        return (
            self.reference.is_hosted if self.reference else isinstance(self.definition, HostedTool)
        )


E = TypeVar("E", ToolEntry, ChosenTool)
Entries = Annotated[list[ToolEntry], Field(max_length=limits.TOOLS, fail_fast=True)]


class ToolUpdate(Fields):
    replace: Entries | None = None
    add: Entries = []
    remove: Annotated[list[ChosenTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []

    @field_validator("replace", "add", "remove")
    @classmethod
    def _without_hosted(cls, entries: list[E]) -> list[E]:
        return [entry for entry in entries if not entry.is_hosted]


class Update(Fields):
    reasoning: Reasoning = Reasoning()
    text: TextOptions | None = None
    tools: ToolUpdate = ToolUpdate()


class Addition(Fields):
    tools: Tools = []


class Configuration:
    def __init__(self, tools: Iterable[AnyTool], reasoning: Reasoning, text: TextOptions) -> None:
        self.reasoning = reasoning
        self.text = text
        self._own = list(callees_of(tools))
        self._added: dict[str, Callee] = {}
        # When each tool or namespace was last switched, and whether on. None stands for all tools.
        self._switches: dict[tuple[str, str] | None, tuple[int, bool]] = {None: (-1, True)}
        self._clock = count()

    def callees(self) -> list[Callee]:
        own = [callee for callee in self._own if callee.tool.name not in self._added]
        return [callee for callee in (*own, *self._added.values()) if self._is_on(callee)]

    def apply(self, item: Item) -> None:
        if item.type == "additional_tools":
            self._define(Addition.model_validate(item.settings).tools)
        elif item.type == "configuration_update":
            update = Update.model_validate(item.settings)
            if update.reasoning.switch() is not None:
                self.reasoning = update.reasoning
            self.text = update.text or self.text
            self._update_tools(update.tools)

    def _update_tools(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._switch(None, is_on=False)
        for entry in (*(update.replace or ()), *update.add):
            if entry.definition:
                self._define([entry.definition])
            elif entry.reference:
                self._switch(_subject(entry.reference), is_on=True)
        for reference in update.remove:
            self._switch(_subject(reference), is_on=False)

    def _define(self, tools: Iterable[AnyTool]) -> None:
        for callee in callees_of(tools):
            self._added[callee.tool.name] = callee
            self._switch(("tool", callee.tool.name), is_on=True)

    def _switch(self, subject: tuple[str, str] | None, *, is_on: bool) -> None:
        self._switches[subject] = (next(self._clock), is_on)

    def _is_on(self, callee: Callee) -> bool:
        subjects = [None, ("namespace", callee.namespace or ""), ("tool", callee.tool.name)]
        _, is_on = max(self._switches[each] for each in subjects if each in self._switches)
        return is_on


def _subject(reference: ChosenTool) -> tuple[str, str]:
    kind = "namespace" if reference.type == "namespace" else "tool"
    return kind, reference.full_name
