"""SGLang's native API."""

from baton_gateway.dialects.sglang.request import GenerateRequest

__all__ = ["GenerateRequest"]
