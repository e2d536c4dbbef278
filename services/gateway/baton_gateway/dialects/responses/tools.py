"""The tools of the Responses API and the choice among them, as plain functions."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from baton_gateway import limits
from baton_gateway.dialects import hosted
from baton_gateway.dialects.base import Fields, Json, ToolName, join_parts
from baton_gateway.dialects.responses.items import full_name
from baton_gateway.request import Schema, Tool, ToolChoice

Mode = Literal["auto", "none", "required"]

_CLIENT_TYPES = ("function", "custom", "namespace")


class FunctionTool(Fields):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def definition(self) -> Json:
        left_out = {"type"} if self.strict else {"type", "strict"}
        return self.model_dump(exclude=left_out, exclude_none=True)


class CustomFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Fields):
    """Takes free text. The model sees a function with one string parameter."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: CustomFormat = CustomFormat()

    def definition(self) -> Json:
        text = {"type": "string"}
        if self.format.definition:
            syntax = self.format.syntax
            grammar = self.format.definition
            text["description"] = f"Text that matches this {syntax} grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"name": self.name, "description": self.description, "parameters": parameters}


class NamespaceTool(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]],
        Field(max_length=limits.TOOLS, fail_fast=True),
    ]


class HostedTool(Fields):
    """Stands for a tool of any other type, which the model is not shown."""

    type: Literal["hosted"]
    original_type: str


def _mark_hosted(tool: Any) -> Any:
    """Hosted tools have no names, so a function with a misspelt type is not mistaken for one."""
    match tool:
        case {"type": str(kind)} if kind not in _CLIENT_TYPES and not tool.get("name"):
            return {"type": "hosted", "original_type": kind}
    return tool


AnyTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | HostedTool,
    Field(discriminator="type"),
    BeforeValidator(_mark_hosted),
]
Tools = Annotated[list[AnyTool], Field(max_length=limits.TOOLS, fail_fast=True)]


def describe_tools(tools: Iterable[AnyTool]) -> list[Json]:
    """Those that the model is shown, as the client wrote them."""
    return [tool.model_dump() for tool in tools if not isinstance(tool, HostedTool)]


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    name: str
    namespace: str | None
    is_custom: bool


def callees_of(tools: Iterable[AnyTool]) -> Iterator[Callee]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            yield from _members(tool)
        elif not isinstance(tool, HostedTool):
            yield Callee(Tool(tool.definition()), tool.name, None, tool.type == "custom")


def _members(namespace: NamespaceTool) -> Iterator[Callee]:
    for position, member in enumerate(namespace.tools):
        definition = member.definition() | {"name": full_name(namespace.name, member.name)}
        if position == 0 and namespace.description:  # prompts have no place for a namespace's own
            descriptions = [namespace.description, member.description or ""]
            definition["description"] = join_parts(descriptions)
        yield Callee(Tool(definition), member.name, namespace.name, member.type == "custom")


class ChosenTool(Fields):
    type: str
    name: str = ""
    namespace: str | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in _CLIENT_TYPES

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


class ToolChoiceField(ChosenTool):
    """One tool that must be called, or with the type `allowed_tools`, some that may be."""

    mode: Mode = "auto"
    tools: Annotated[list[ChosenTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []

    def typed(self, *, parallel: bool) -> ToolChoice:
        if self.type != "allowed_tools":
            if self.is_hosted:
                raise hosted.cannot_force(self.type)
            return ToolChoice.named(self.full_name)
        if names := [tool.full_name for tool in self.tools if not tool.is_hosted]:
            return ToolChoice(self.mode, parallel=parallel, allowed=names)
        if self.mode == "required" and self.tools:
            raise hosted.cannot_force(self.tools[0].type)
        return ToolChoice("none" if self.mode == "auto" else self.mode, allowed=[])

    def describe(self) -> Json:
        if self.type != "allowed_tools":
            return self.model_dump(include={"type", "name", "namespace"}, exclude_none=True)
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools if not tool.is_hosted]
        return {"type": self.type, "mode": self.mode, "tools": tools}
