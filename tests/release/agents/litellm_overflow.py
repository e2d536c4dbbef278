"""Prints what LiteLLM raises, on each route, for a prompt that is beyond the context."""

import litellm

litellm.suppress_debug_info = True
MODEL = "deepseek-ai/DeepSeek-V3.2"
ADDRESS = "http://127.0.0.1:8000"
messages = [{"role": "user", "content": "word " * 170_000}]
ROUTES = {
    "chat": (litellm.completion, "hosted_vllm", f"{ADDRESS}/v1", {"messages": messages}),
    "messages": (litellm.completion, "anthropic", ADDRESS, {"messages": messages}),
    "responses": (litellm.responses, "openai", f"{ADDRESS}/v1", {"input": messages}),
}

for route, (call, provider, address, body) in ROUTES.items():
    for stream in (False, True):
        try:
            list(
                call(
                    model=f"{provider}/{MODEL}",
                    api_base=address,
                    api_key="dummy",
                    stream=stream,
                    **body,
                )
            )
        except Exception as error:
            print(route, type(error).__name__)
