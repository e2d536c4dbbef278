"""Where the server listens, who may call it, and whose code it runs."""

from baton_cli.peers.rules import Refused, Same, Topic, Translated, Unneeded
from baton_cli.peers.translation import Translation
from baton_cli.peers.values import json_value


def _api_keys(line: Translation, keys: list[str]) -> None:
    line.set("api_key", " ".join(keys))
    if keys[1:]:
        line.note(f"takes each of the {len(keys)} words after it for a key")


def _origins(line: Translation, words: list[str]) -> None:
    text = " ".join(words)
    origins = json_value(text) if text.lstrip().startswith("[") else words
    line.set("allowed_origins", " ".join(map(str, origins)) or None)


TOPIC = Topic(
    "Listening and access",
    [
        Same(
            "The same, but loopback by default, where vLLM takes every address.",
            sglang="--host=",
            vllm="--host=",
        ),
        Same(
            "The same, but 8000 by default, where SGLang has 30000.",
            sglang="--port=",
            vllm="--port=",
        ),
        Same(
            "The port of Baton's own gRPC API, which is neither peer's.",
            sglang="--grpc-port=",
            vllm="--grpc-port=",
        ),
        Translated(
            "The same, with one key or several.",
            _api_keys,
            sglang="--api-key=",
            vllm="--api-key+",
        ),
        Same("The same.", sglang="--admin-api-key="),
        Translated("The same, as a JSON list or as words.", _origins, vllm="--allowed-origins+"),
        Same("The same: a YAML file of flags.", sglang="--config=", vllm="--config="),
        Unneeded(
            "it tunes a protocol that is not on",
            sglang="""
                --http2-initial-connection-window-size= --http2-max-concurrent-streams=
                --grpc-response-timeout-secs= --sidecar-args=
            """,
        ),
        Unneeded("the gateway has no pages of API documentation", vllm="--enable-offline-docs"),
        Unneeded(
            "Baton reads no VLLM_* variable, and warns of a BATON_* variable that it does not know",
            vllm="--fail-on-environ-validation",
        ),
        Refused(
            "the gateway speaks plain HTTP; put a proxy in front of it for TLS. --tls-cert "
            "protects only gRPC",
            sglang="""
                --ssl-ca-certs= --ssl-certfile= --ssl-keyfile= --ssl-keyfile-password=
                --enable-ssl-refresh
            """,
            vllm="""
                --ssl-cert-reqs=0 --ssl-ca-certs= --ssl-certfile= --ssl-ciphers= --ssl-keyfile=
                --enable-ssl-refresh
            """,
        ),
        Refused(
            "the gateway serves HTTP/1.1 on a TCP port, at the root and with its own limits; put "
            "a proxy in front of it for this",
            sglang="--fastapi-root-path= --enable-http2",
            vllm="""
                --uds= --root-path= --middleware= --sse-keep-alive-interval=0
                --h11-max-incomplete-event-size=4194304 --h11-max-header-count=256
                --max-tokenize-tokens=0|-1
            """,
        ),
        Refused(
            "only --allowed-origins sets what browsers may do; put a proxy in front of the "
            "gateway for more",
            vllm='--allow-credentials --allowed-methods=["*"] --allowed-headers=["*"]',
        ),
        Refused(
            "the gateway has no documentation pages, but serves /openapi.json; guard it with "
            "--api-key, and drop this flag",
            vllm="--disable-fastapi-docs",
        ),
        Refused(
            "Baton has a gRPC API of its own; use that, on --grpc-port",
            sglang="--grpc-mode --sidecar=",
            vllm="--grpc",
        ),
        Refused(
            "Baton runs no code from requests; drop this flag, which thinking budgets do not need",
            sglang="--enable-custom-logit-processor",
        ),
        Refused(
            "Baton loads no plug-ins and runs no code from requests; drop this flag",
            sglang="--custom-weight-loader* --forward-hooks=",
            vllm="""
                --logits-processors+ --model-class-overrides= --io-processor-plugin=
                --reasoning-parser-plugin= --tool-parser-plugin= --worker-cls=auto
                --worker-extension-cls= --scheduler-cls=
            """,
        ),
    ],
)
