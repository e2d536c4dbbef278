"""OpenAI's Responses API, as the Open Responses schema describes it."""

from baton_gateway.dialects.responses.request import ResponseRequest

__all__ = ["ResponseRequest"]
