"""Logs, metrics, traces and profiles."""

from baton_cli.peers.rules import Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import chooses, index, is_empty, json_object, note_rest, sets

_LEVELS = {name: name for name in ("debug", "info", "warning", "error")}
_LEVELS |= {"notset": "debug", "warn": "warning", "critical": "error", "fatal": "error"}
_LOGS = "Baton logs a line for each request to standard error, as --log-level and --log-format say"
_log_level = chooses("log_level", _LEVELS, "give debug, info, warning or error")


def _logging_config(line: Translation, text: str) -> None:
    config = json_object(text)
    if "log_level" in config:
        _log_level(line, str(config.pop("log_level")))
    if "formatter" in config:
        line.set("log_format", config.pop("formatter"))
    note_rest(line, config, _LOGS)


def _log_requests(line: Translation, is_on: bool) -> None:
    """vLLM keeps prompts out of its log above the debug level."""
    line.derive("log_requests", lambda settings: is_on and settings.log_level == "debug")
    if is_on:
        line.note("logs prompts only at --log-level debug, as in vLLM; see --log-requests")


def _without_prompts(line: Translation) -> None:
    """Baton logs a body whole or not at all, and must not log more than was allowed."""
    line.amend("log_requests", lambda settings: False)
    line.note("keeps requests' bodies out of the log")


def _requests_level(line: Translation, text: str) -> None:
    if index(text) < 2:
        _without_prompts(line)


def _max_log_len(line: Translation, text: str) -> None:
    if not is_empty(text):
        _without_prompts(line)


def _profiler_config(line: Translation, text: str) -> None:
    config = json_object(text)
    if "torch_profiler_dir" in config:
        line.set("profile_dir", config.pop("torch_profiler_dir"))
    note_rest(line, config, "/start_profile always records a torch profile")


TOPIC = Topic(
    "Logs, metrics and traces",
    [
        Same(
            "The same.",
            sglang="--log-requests --enable-trace --otlp-traces-endpoint=",
            vllm="--otlp-traces-endpoint=",
        ),
        Translated(
            "The same, in either case. critical is error.",
            _log_level,
            sglang="--log-level=",
            vllm="--log-level=",
        ),
        Translated(
            "--log-format, for every line.", sets("log_format"), sglang="--log-requests-format="
        ),
        Translated(
            "Its log_level and formatter are --log-level and --log-format.",
            _logging_config,
            vllm="--logging-config=",
        ),
        Translated(
            "--log-requests, if the level is debug, since only then does vLLM log prompts.",
            _log_requests,
            vllm="--enable-log-requests",
        ),
        Translated(
            "0 and 1 turn --log-requests off.", _requests_level, sglang="--log-requests-level="
        ),
        Translated(
            "It turns --log-requests off, which cannot shorten a prompt.",
            _max_log_len,
            vllm="--max-log-len=",
        ),
        Translated(
            "Its torch_profiler_dir is --profile-dir.", _profiler_config, vllm="--profiler-config="
        ),
        Unneeded("the gateway always serves /metrics", sglang="--enable-metrics"),
        Unneeded(
            "/metrics and /workers have a fixed set of figures, labels and buckets",
            sglang="""
                --enable-mfu-metrics --enable-metrics-for-all-schedulers
                --tokenizer-metrics-allowed-custom-labels+ --tokenizer-metrics-custom-labels-header=
                --extra-metric-labels= --bucket-e2e-request-latency+ --bucket-inter-token-latency+
                --bucket-time-to-first-token+ --prompt-tokens-buckets+ --generation-tokens-buckets+
                --collect-tokens-histogram --enable-forward-pass-metrics
                --forward-pass-metrics-ipc-name= --forward-pass-metrics-worker-id=
                --export-metrics-to-file --export-metrics-to-file-dir=
            """,
            vllm="""
                --enable-mfu-metrics --show-hidden-metrics-for-version= --kv-cache-metrics
                --kv-cache-metrics-sample= --custom-histogram-buckets= --cudagraph-metrics
                --enable-server-load-tracking
            """,
        ),
        Unneeded(
            _LOGS,
            sglang="""
                --log-level-http= --log-requests-target+ --log-schedule-decisions
                --uvicorn-access-log-exclude-prefixes* --crash-dump-folder=
                --gc-warning-threshold-secs= --decode-log-interval=
                --enable-request-time-stats-logging --show-time-cost
            """,
            vllm="""
                --uvicorn-log-level= --disable-uvicorn-access-log
                --disable-access-log-for-endpoints= --disable-log-stats --aggregate-engine-logging
                --enable-logging-iteration-details --enable-log-deltas --log-error-stack
                --jit-monitor-mode= --jit-monitor-verbose
            """,
        ),
        Unneeded(
            "a trace always covers the gateway and both workers, under Baton's service names",
            sglang="--trace-modules= --otlp-service-name=",
            vllm="--collect-detailed-traces+",
        ),
        Unneeded(
            "/start_profile records a torch profile",
            sglang="--enable-layerwise-nvtx-marker",
            vllm="--enable-layerwise-nvtx-tracing",
        ),
        Unneeded(
            "it tunes a debugging aid that is not on",
            sglang="--kv-canary-real-data= --kv-canary-sweep-interval= --debug-tensor-dump-layers+",
        ),
        Refused("replies are never logged; record them in a proxy", vllm="--enable-log-outputs"),
        Refused(
            "Baton has no such debugging aid; baton verify checks a running server",
            sglang="""
                --kv-canary=none --debug-tensor-dump-inject= --debug-tensor-dump-input-file=
                --debug-tensor-dump-output-folder= --msprobe-dump-config=
            """,
        ),
    ],
)
