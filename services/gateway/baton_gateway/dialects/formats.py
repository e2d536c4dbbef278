"""The fields that constrain a whole reply, under OpenAI's, SGLang's and vLLM's names."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from baton_core.errors import RequestError
from baton_gateway import jsontext
from baton_gateway.dialects.base import Fields
from baton_gateway.request import OutputFormat, Schema


def _parsed(schema: Any) -> Any:
    return jsontext.loads(schema) if isinstance(schema, str) else schema


SchemaOrText = Annotated[Schema, BeforeValidator(_parsed, json_schema_input_type=Schema | str)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class JsonSchema(Fields):
    schema_: Schema | None = Field(None, alias="schema")
    strict: bool = True


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()

    def output_format(self) -> OutputFormat | None:
        if self.type != "json_schema":
            return None if self.type == "text" else OutputFormat.json_object()
        if self.json_schema.schema_ is None:
            raise RequestError("response_format needs json_schema.schema.", "response_format")
        return OutputFormat("json", self.json_schema.schema_, strict=self.json_schema.strict)


class StructuredOutputs(Fields):
    unsupported = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_: SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class FormatFields(Fields):
    response_format: ResponseFormat = ResponseFormat(type="text")
    # SGLang's
    json_schema: SchemaOrText | None = None
    regex: str | None = None
    ebnf: str | None = None
    # vLLM's, and those that it had before
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def output_format(self) -> OutputFormat | None:
        """Clients that suit several servers send one format under several names."""
        asked = [each for each in self._formats() if each.value is not None]
        for other in asked[1:]:
            if (other.kind, other.value) != (asked[0].kind, asked[0].value):
                raise RequestError(
                    f"A reply can have one format, but {asked[0].field} and {other.field} differ.",
                    other.field,
                )
        return asked[0] if asked else None

    def _formats(self) -> Iterator[OutputFormat]:
        if standard := self.response_format.output_format():
            yield standard
        structured = self.structured_outputs
        if structured.json_object:
            yield OutputFormat.json_object("structured_outputs.json_object")
        yield OutputFormat("json", structured.json_, "structured_outputs.json")
        yield OutputFormat("regex", structured.regex, "structured_outputs.regex")
        yield OutputFormat("choice", structured.choice, "structured_outputs.choice")
        yield OutputFormat("ebnf", structured.grammar, "structured_outputs.grammar")
        yield OutputFormat("json", self.json_schema, "json_schema")
        yield OutputFormat("regex", self.regex, "regex")
        yield OutputFormat("ebnf", self.ebnf, "ebnf")
        yield OutputFormat("json", self.guided_json, "guided_json")
        yield OutputFormat("regex", self.guided_regex, "guided_regex")
        yield OutputFormat("choice", self.guided_choice, "guided_choice")
        yield OutputFormat("ebnf", self.guided_grammar, "guided_grammar")
