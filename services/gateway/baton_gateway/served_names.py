"""The names that the model is served under, and what each gives to a request that does not say."""

from dataclasses import replace
from typing import TypeVar

from baton_core.settings import RequestDefaults, Settings
from baton_gateway.errors import NotFoundError
from baton_gateway.request import Conversation, Request

T = TypeVar("T")

_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
_THINKING_SWITCHES = ("thinking", "enable_thinking")


class ServedNames:
    def __init__(self, settings: Settings) -> None:
        self._main = settings.model_name
        self._is_strict = settings.strict_model_name
        self._cap = settings.max_output_tokens
        server = _with_switches_read(settings.server_defaults)
        self._defaults = {self._main: server} | {
            name: _over(_with_switches_read(own), server) for name, own in settings.aliases.items()
        }

    @property
    def names(self) -> list[str]:
        return list(self._defaults)

    def check(self, name: str) -> None:
        if name not in self._defaults:
            served = ", ".join(map(repr, self._defaults))
            message = f"This server has no model {name[:256]!r}. It serves {served}."
            raise NotFoundError(message, "model", "model_not_found")

    def resolve(self, name: str | None) -> str:
        """Unless names are strict, any other stands for the first."""
        if name and self._is_strict:
            self.check(name)
        return name if name in self._defaults else self._main

    def complete(self, request: Request, name: str) -> Request:
        defaults = self._defaults[name]
        sampling = defaults.model_dump(include=_SAMPLING, exclude_none=True)
        request = replace(
            request,
            prompts=[
                self.complete_chat(prompt, name) if isinstance(prompt, Conversation) else prompt
                for prompt in request.prompts
            ],
            sampling=sampling | dict(request.sampling),
            thinking_budget=_first(request.thinking_budget, defaults.thinking_token_budget),
        )
        return self._with_limit(request, defaults.max_tokens)

    def complete_chat(self, conversation: Conversation, name: str) -> Conversation:
        defaults = self._defaults[name]
        variables = defaults.chat_template_kwargs | dict(conversation.template_variables)
        return replace(
            conversation,
            thinking=_first(conversation.thinking, defaults.thinking),
            effort=conversation.effort or defaults.reasoning_effort,
            template_variables=variables,
        )

    def _with_limit(self, request: Request, default: int | None) -> Request:
        """A limit that the caller did not set never makes a prompt too long."""
        if default and (request.max_tokens is None or not request.sets_max_tokens):
            request = replace(
                request, max_tokens=max(default, request.min_tokens), clamps_max_tokens=True
            )
        if self._cap is None:
            return request
        if request.max_tokens is None:
            return replace(request, max_tokens=self._cap, clamps_max_tokens=True)
        return replace(request, max_tokens=min(request.max_tokens, self._cap))


def _first(own: T | None, default: T | None) -> T | None:
    return default if own is None else own


def _with_switches_read(defaults: RequestDefaults) -> RequestDefaults:
    """Template variables and an effort turn thinking on or off, as they do in a request."""
    variables = dict(defaults.chat_template_kwargs)
    switches = [variables.pop(name, None) for name in _THINKING_SWITCHES]
    effort = defaults.reasoning_effort or variables.pop("reasoning_effort", None)
    switches = [defaults.thinking, *switches, effort and effort != "none"]
    thinking = next((bool(switch) for switch in switches if switch is not None), None)
    read: dict[str, object] = {
        "thinking": thinking,
        "reasoning_effort": effort,
        "chat_template_kwargs": variables,
    }
    budget = variables.get("thinking_budget")
    if defaults.thinking_token_budget is None and type(budget) is int:
        read["thinking_token_budget"] = budget
    return defaults.model_copy(update=read)


def _over(own: RequestDefaults, server: RequestDefaults) -> RequestDefaults:
    variables = server.chat_template_kwargs | own.chat_template_kwargs
    given = own.model_dump(exclude_none=True) | {"chat_template_kwargs": variables}
    return server.model_copy(update=given)
