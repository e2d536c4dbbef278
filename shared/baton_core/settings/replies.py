"""The names that a gateway answers to, and what a request gets if it does not say."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from baton_core.settings.fields import Count, Section, setting


class RequestDefaults(BaseModel):
    """What a served name gives to a request that leaves these out."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    thinking: bool | None = None
    thinking_token_budget: Annotated[int, Field(ge=0)] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


_JSON_FORMATS: dict[str, TypeAdapter[Any]] = {
    "request_defaults": TypeAdapter(RequestDefaults),
    "model_aliases": TypeAdapter(dict[str, RequestDefaults]),
    "default_chat_template_kwargs": TypeAdapter(dict[str, Any]),
}


class ReplySettings(Section):
    default_thinking: bool | None = setting(
        None, "Whether a chat thinks if its request does not say. Default: as the model's format."
    )
    default_chat_template_kwargs: str | None = setting(
        None, "A JSON object of template variables, which a request's own override."
    )
    default_max_tokens: Count | None = setting(
        None, "Output tokens for a request that sets no limit. Default: the rest of the context."
    )
    max_output_tokens: Count | None = setting(
        None, "Most output tokens of any reply. A higher limit in a request is lowered to this."
    )
    request_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = setting(
        None, "Seconds after which a request that has not ended fails with 504."
    )
    request_defaults: str | None = setting(
        None, 'JSON with defaults for every request, such as {"temperature": 0.6}.'
    )
    model_aliases: str | None = setting(
        None,
        'More served names, with defaults, as JSON: {"deepseek-reasoner": {"thinking": true}}.',
    )
    random_seed: int | None = setting(
        None, "Seeds the seeds of requests that give none, so that the same series repeats."
    )
    strict_model_name: bool = setting(False, "Refuse a request for a name that is not served.")

    @field_validator(*_JSON_FORMATS)
    @classmethod
    def _fits_its_format(cls, text: str | None, info: Any) -> str | None:
        try:
            _parse(info.field_name, text)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(": ".join(map(str, (*first["loc"], first["msg"])))) from None
        return text

    @property
    def aliases(self) -> dict[str, RequestDefaults]:
        return dict(_parse("model_aliases", self.model_aliases))

    @property
    def server_defaults(self) -> RequestDefaults:
        """Those of every name. The flags for single defaults go before --request-defaults."""
        given: RequestDefaults = _parse("request_defaults", self.request_defaults)
        variables = _parse("default_chat_template_kwargs", self.default_chat_template_kwargs)
        flags = {
            "thinking": self.default_thinking,
            "max_tokens": self.default_max_tokens,
            "chat_template_kwargs": given.chat_template_kwargs | variables,
        }
        return given.model_copy(update={k: v for k, v in flags.items() if v is not None})


def _parse(name: str, text: str | None) -> Any:
    return _JSON_FORMATS[name].validate_json(text or "{}")
