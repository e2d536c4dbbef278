"""What the dialects share in reading a request's body."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from baton_core.errors import RequestError
from baton_core.generation import MAX_PRIORITY
from baton_gateway import jsontext, limits
from baton_gateway.errors import Failure
from baton_gateway.gateway import Gateway
from baton_gateway.planning import RequestPlan
from baton_gateway.request import Request
from baton_gateway.request_context import RequestContext
from baton_gateway.threads import stop_if_abandoned

Json = dict[str, Any]
Frames = Iterable[Json]
# Options that would change the answer if they were honoured, each with the values that would not.
Unsupported = Mapping[str, tuple[object, ...]]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

StopString = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)]
# A name stands unescaped in the model's call syntax.
ToolName = Annotated[str, Field(pattern=r'^[^\s"<>`{｜]+$', max_length=256)]
RequestId = Annotated[str, Field(max_length=limits.REQUEST_ID_LENGTH)]
Budget = Annotated[int, Field(ge=-1)]  # of thinking tokens; -1 is no budget
_Salt = Annotated[str, Field(max_length=limits.CACHE_SALT_LENGTH)]


@dataclass(frozen=True, slots=True)
class Stream:
    frames: AsyncGenerator[Frames]
    failure: Callable[[Failure], Frames]
    terminator: bytes


class Fields(BaseModel):
    """A JSON object in a request. Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_supported(cls, given: Any) -> Any:
        stop_if_abandoned()
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.unsupported.items():
            if given.get(name) not in (None, *harmless):
                raise RequestError(f"{name} is not supported.", name, "unsupported_parameter")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def parse(
        cls, content: bytes | str, subject: str = "The request body", *, part_separator: str = "\n"
    ) -> Self:
        """`part_separator` is what the model expects between the text parts of one message."""
        try:
            given = jsontext.loads(content)
        except ValueError as error:
            raise RequestError(f"{subject} cannot be read as JSON: {error}.") from None
        if not isinstance(given, dict):
            raise RequestError(f"{subject} must be a JSON object.")
        try:
            return cls.model_validate(given, context=part_separator)
        except ValidationError as error:
            raise _most_specific(error.errors(include_url=False), given) from None


class Body(Fields):
    """The body of a POST, which knows how to answer itself."""

    # What this API calls the fields that errors name in the typed request.
    field_names: ClassVar[Mapping[str | None, str]] = {}

    @staticmethod
    def error_body(failure: Failure) -> Json:
        usual = "invalid_request_error" if failure.status < 500 else "server_error"
        kind = _ERROR_TYPES.get(failure.status, usual)
        details = {"message": failure.message, "param": failure.field, "code": failure.code}
        return {"error": {"type": kind, **details}}

    @abstractmethod
    async def answer(
        self, gateway: Gateway, context: RequestContext
    ) -> Json | list[Json] | Stream: ...


class CustomParams(Fields):
    """SGLang's, for the processor that it takes beside them."""

    thinking_budget: Budget | None = None


class Generating(Body):
    """A body that takes a slot in a worker's queue."""

    prompt_cache_key: str | None = None  # names the session, unless a header does
    model: str | None = None
    rid: RequestId = ""  # SGLang's name, and then vLLM's
    request_id: RequestId = ""
    priority: Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    cache_salt: _Salt = ""
    extra_key: _Salt = ""
    thinking_token_budget: Budget | None = None  # vLLM's name, SGLang's two, and Qwen's
    max_thinking_tokens: Budget | None = None
    custom_params: CustomParams = CustomParams()
    thinking_budget: Budget | None = None

    @field_validator("rid", mode="before")
    @classmethod
    def _first_of_a_batch(cls, given: Any) -> Any:
        return next(iter(given), "") if isinstance(given, list) else given

    @field_validator("cache_salt", "extra_key", "max_thinking_tokens", mode="before")
    @classmethod
    def _same_for_a_batch(cls, given: Any) -> Any:
        if not (isinstance(given, list) and given):
            return given
        if any(each != given[0] for each in given):
            raise ValueError("all the prompts of a batch must have the same")
        return given[0]

    def introduce(self, gateway: Gateway, context: RequestContext) -> None:
        """Tell the context whose request this is."""
        context.session = context.session or self.prompt_cache_key
        caller = context.tenant.caller(
            self.rid or self.request_id or context.request_id,
            gateway.settings.priority_sign * self.priority,
            (self.cache_salt, self.extra_key),
            in_session=bool(context.session),
        )
        context.identify(caller)

    async def plan(
        self, request: Request, gateway: Gateway, context: RequestContext
    ) -> RequestPlan:
        """Of several budgets, the smallest holds."""
        given = [budget for budget in self.budgets() if budget is not None]
        budget = min((each for each in given if each >= 0), default=-1 if given else None)
        return await gateway.plan(replace(request, thinking_budget=budget), context, self.model)

    def budgets(self) -> list[int | None]:
        """The thinking budget, under each of this API's spellings."""
        sglang = self.max_thinking_tokens, self.custom_params.thinking_budget
        return [self.thinking_token_budget, self.thinking_budget, *sglang]


def _most_specific(errors: list[ErrorDetails], given: Json) -> RequestError:
    """A union has an error for each of its forms. The form that was meant has the deepest, and
    one that is not about the value's type."""
    error = max(errors, key=lambda e: (len(_path(e, given)), not e["type"].endswith("_type")))
    path = _path(error, given)
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    message = error["msg"].removeprefix("Value error, ")
    return RequestError(f"{field}: {message}." if field else f"{message}.", field or None)


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """The error's location, without the names that pydantic gives to a union's forms."""
    steps = list(error["loc"])
    missing = [steps.pop()] if error["type"] == "missing" else []
    path = []
    for step in steps:
        with suppress(LookupError, TypeError):
            value = value[step]
            path.append(step)
    return path + missing


def join_parts(parts: Iterable[str]) -> str:
    return "\n".join(parts)


def join_message(parts: Iterable[str], info: ValidationInfo) -> str:
    """The text parts of one message, while `Fields.parse` reads it."""
    separator: str = info.context or "\n"
    return separator.join(parts)
