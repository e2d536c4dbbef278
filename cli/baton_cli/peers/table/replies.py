"""Served names, prompts, parsers, and what a request gets by default."""

import json
from pathlib import Path
from typing import Any

from baton_cli.peers.rules import Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import is_empty, json_object, note_rest, sets
from baton_core.checkpoint import read_json
from baton_core.settings import Settings

# What the peers sample with when they read no generation_config.json.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_SAMPLING_KEYS = (*_NEUTRAL, "presence_penalty", "frequency_penalty", "max_new_tokens")
_TOOL_CALL_PARSERS = {"auto": None, "qwen3_json": "hermes"}
_THINK_TAGS = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
_GRAMMARS = "structured output always uses llguidance"


def _served_names(line: Translation, names: list[str]) -> None:
    def with_aliases(settings: Settings) -> str:
        aliases: dict[str, Any] = {name: {} for name in names if name != settings.model_name}
        return json.dumps(aliases | json.loads(settings.model_aliases or "{}"))

    line.set("served_model_name", names[0])
    if names[1:]:
        line.amend("model_aliases", with_aliases)


def _chat_template(line: Translation, template: str) -> None:
    if "{%" in template or "{{" in template:
        raise ValueError("save the template in a file, and give its path")
    line.set("chat_template", template)


def _reasoning_parser(line: Translation, name: str) -> None:
    is_unset = name.lower() in ("", "auto", "none")
    line.set("reasoning_parser", None if is_unset else name)
    if name.lower() == "none":
        line.note("none has no effect: reasoning is parsed whenever the model's format has it")


def _reasoning_config(line: Translation, text: str) -> None:
    config = json_object(text)
    if parser := config.pop("reasoning_parser", None):
        _reasoning_parser(line, str(parser))
    if others := [key for key, value in config.items() if value not in ("", _THINK_TAGS.get(key))]:
        raise ValueError(f"reasoning lies between <think> and </think>; drop {', '.join(others)}")


def _structured_outputs(line: Translation, text: str) -> None:
    config = json_object(text)
    if parser := config.pop("reasoning_parser", None):
        _reasoning_parser(line, str(parser))
    if others := [key for key, value in config.items() if value and key != "backend"]:
        raise ValueError(f"each request's schema decides its grammar; drop {', '.join(others)}")
    note_rest(line, config, _GRAMMARS)


def _sampling(config: dict[str, Any]) -> dict[str, Any]:
    if others := [key for key in config if key not in _SAMPLING_KEYS]:
        raise ValueError(f"the server has no default for {', '.join(others)}; send it in requests")
    return config | {"top_k": 0} if config.get("top_k") == -1 else config


def _request_defaults(line: Translation, defaults: dict[str, Any], *, overrides: bool) -> None:
    def merged(settings: Settings) -> str:
        others = json.loads(settings.request_defaults or "{}")
        return json.dumps(others | defaults if overrides else defaults | others)

    if defaults:
        line.amend("request_defaults", merged)


def _preferred_sampling(line: Translation, text: str) -> None:
    defaults = _sampling(json_object(text))
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    _request_defaults(line, defaults, overrides=True)
    line.note("gives its defaults to chat requests too, which in SGLang 0.5.6 keep their own")


def _sampling_defaults(line: Translation, source: str) -> None:
    if source == "openai":
        _request_defaults(line, _NEUTRAL, overrides=False)
    elif source != "model":
        raise ValueError("give model or openai")


def _override_generation_config(line: Translation, text: str) -> None:
    defaults = _sampling(json_object(text))
    if "max_new_tokens" in defaults:
        line.set("max_output_tokens", defaults.pop("max_new_tokens"))
    _request_defaults(line, defaults, overrides=True)


def _generation_config(line: Translation, source: str) -> None:
    if source == "auto":
        return
    path = Path(source).expanduser() / "generation_config.json"
    stated = {} if source == "vllm" else read_json(path)
    keys = [key for key in _SAMPLING_KEYS if stated.get(key) is not None]
    defaults = _sampling({key: stated[key] for key in keys})
    if cap := defaults.pop("max_new_tokens", None):
        line.amend("max_output_tokens", lambda settings: settings.max_output_tokens or cap)
    _request_defaults(line, _NEUTRAL | defaults, overrides=False)


TOPIC = Topic(
    "Prompts and replies",
    [
        Translated(
            "The first name is --served-model-name, and the others join --model-aliases.",
            _served_names,
            sglang="--served-model-name=",
            vllm="--served-model-name+",
        ),
        Translated(
            "The same for a file. A template's name, or its text, is refused.",
            _chat_template,
            sglang="--chat-template=",
            vllm="--chat-template=",
        ),
        Same(
            "The same.",
            sglang="--default-chat-template-kwargs=",
            vllm="--default-chat-template-kwargs=",
        ),
        Translated(
            "The same, in either peer's spelling. auto is the default.",
            sets(
                "tool_call_parser",
                lambda name: None if is_empty(name) else _TOOL_CALL_PARSERS.get(name, name),
            ),
            sglang="--tool-call-parser=",
            vllm="--tool-call-parser=",
        ),
        Translated(
            "The same, in either peer's spelling. auto is the default.",
            _reasoning_parser,
            sglang="--reasoning-parser=",
            vllm="--reasoning-parser=",
        ),
        Translated(
            "Its reasoning_parser is --reasoning-parser. Markers other than think tags are "
            "refused.",
            _reasoning_config,
            vllm="--reasoning-config=",
        ),
        Translated(
            "Its reasoning_parser is --reasoning-parser. Keys that change a grammar are refused.",
            _structured_outputs,
            vllm="--structured-outputs-config=",
        ),
        Translated(
            "--request-defaults.", _preferred_sampling, sglang="--preferred-sampling-params="
        ),
        Translated(
            "--request-defaults. Its max_new_tokens is a cap, --max-output-tokens.",
            _override_generation_config,
            vllm="--override-generation-config=",
        ),
        Translated(
            "openai puts neutral values in --request-defaults, over the checkpoint's.",
            _sampling_defaults,
            sglang="--sampling-defaults=",
        ),
        Translated(
            "vllm puts neutral values in --request-defaults, over the checkpoint's, and a folder "
            "puts its own there.",
            _generation_config,
            vllm="--generation-config=",
        ),
        Unneeded(
            "tool calls and reasoning are always parsed",
            vllm="--enable-auto-tool-choice --enable-reasoning",
        ),
        Unneeded(
            "tools are always left out of the prompt when tool_choice is none",
            vllm="--exclude-tools-when-tool-choice-none",
        ),
        Unneeded(
            "usage always has cached_tokens",
            sglang="--enable-cache-report",
            vllm="--enable-prompt-tokens-details",
        ),
        Unneeded("every reply has an X-Request-Id header", vllm="--enable-request-id-headers"),
        Unneeded("responses can always be stored", sglang="--enable-response-store"),
        Unneeded(
            "replies have no system_fingerprint", vllm="--fingerprint-mode= --fingerprint-value="
        ),
        Unneeded(
            _GRAMMARS,
            sglang="--grammar-backend= --disable-outlines-disk-cache",
            vllm="--guided-decoding-backend=",
        ),
        Unneeded(
            "tokens are sent as soon as they are ready",
            sglang="--stream-interval= --batch-notify-size=",
            vllm="--stream-interval=",
        ),
        Unneeded(
            "a gateway tokenises on its own threads; for more, run more gateways",
            sglang="""
                --tokenizer-worker-num= --detokenizer-worker-num=
                --dynamic-batch-tokenizer-batch-size= --dynamic-batch-tokenizer-batch-timeout=
                --enable-dynamic-batch-tokenizer --enable-tokenizer-batch-encode
                --disable-tokenizer-batch-decode --enable-http-worker-reuseport
            """,
            vllm="""
                --renderer-num-workers= --api-server-count= -asc= --disable-frontend-multiprocessing
            """,
        ),
        Unneeded(
            "it tunes a feature that is not on",
            sglang="""
                --watermark-algorithm= --sampling-mask-max-tokens=
                --return-aux-hidden-state-layer-ids+
            """,
        ),
        Same("The same.", sglang="--random-seed="),
        Translated("--random-seed.", sets("random_seed"), vllm="--seed="),
        Refused(
            "every prompt is written by the server's one template; give it as --chat-template",
            sglang="""
                --trust-request-chat-template --hf-chat-template-name=default --completion-template=
            """,
            vllm="""
                --trust-request-chat-template --chat-template-content-format=auto|string
                --response-role=assistant
            """,
        ),
        Refused(
            "a request's reasoning effort is passed on as it is; set defaults with "
            "--request-defaults",
            vllm="--reasoning-effort-map= --anthropic-disabled-thinking-effort=auto|none",
        ),
        Refused(
            "only a request constrains its output; send a schema, strict tools or logit_bias in it",
            sglang="""
                --constrained-json-disable-any-whitespace --constrained-json-max-whitespace-cnt=
                --constrained-json-whitespace-pattern=
            """,
            vllm="--tool-strict-level=auto --masked-token-ids+",
        ),
        Refused(
            "Baton bans no tokens from the reasoning; drop this flag, which budgets do not need",
            sglang="--enable-strict-thinking?false",
        ),
        Refused(
            "a prompt that is too long gets an error; shorten it in the client",
            sglang="--allow-auto-truncate",
        ),
        Refused(
            "ask for this in each request, with stream_options or return_tokens_as_token_ids",
            sglang="--stream-response-default-include-usage",
            vllm="--enable-force-include-usage --return-tokens-as-token-ids",
        ),
        Refused(
            "/generate streams the whole text so far; for pieces, use /v1/completions",
            sglang="--stream-output --incremental-streaming-output",
        ),
        Refused(
            "a reply has up to 20 log-probabilities for a token, from the raw logits; drop this "
            "flag",
            vllm="--max-logprobs=20 --logprobs-mode=raw_logprobs",
        ),
        Refused(
            "replies do not carry this; drop the flag, and whatever reads it in the client",
            sglang="""
                --enable-return-aux-hidden-states --enable-return-hidden-states
                --enable-return-indexer-topk --enable-return-routed-experts
                --return-hidden-states-mode= --return-input-ids --return-output-ids
            """,
            vllm="""
                --enable-return-routed-experts --return-sampling-mask --aux-output-config=
                --enable-per-request-metrics --per-request-spec-decode-metrics=none
            """,
        ),
        Refused(
            "requests are text or token ids, and the gateway always has the tokenizer; send ids "
            "to /v1/completions",
            sglang="--skip-tokenizer-init",
            vllm="""
                --skip-tokenizer-init --tokens-only --enable-scale-out --enable-prompt-embeds
                --enable-trace-replay
            """,
        ),
        Unneeded(
            "the gateway always serves /tokenizer_info", vllm="--enable-tokenizer-info-endpoint"
        ),
        Refused(
            "send each turn whole, and the prefix cache skips what is not new",
            sglang="--enable-streaming-session",
        ),
        Refused(
            "Baton does not watermark text; drop the flag only if you may serve without it",
            sglang="--enable-watermark --watermark-config=",
            vllm="--watermark-config=",
        ),
        Refused(
            "Baton runs no tools; run them in the client",
            sglang="--tool-server=",
            vllm="--tool-server=",
        ),
    ],
)
