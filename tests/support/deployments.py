"""Two real command lines with which V3.2 is deployed on SGLang."""

import shlex
from pathlib import Path

DEPLOYMENTS = {
    "dp": """
        --model-path MODEL --trust-remote-code --tp-size 8 --dp-size 8 --enable-dp-attention
        --tool-call-parser deepseekv32 --reasoning-parser deepseek-v3 --port=8000 --host=0.0.0.0
        --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1
        --speculative-num-draft-tokens 4
    """,
    "cp": """
        --model-path MODEL --trust-remote-code --port 30031 --host "::" --context-length 65536
        --chunked-prefill-size 65536 --watchdog-timeout 3600 --tp-size 8 --attn-cp-size 8
        --enable-nsa-prefill-context-parallel --cuda-graph-max-bs 75 --chat-template FILE.jinja
        --page-size 64 --model-loader-extra-config '{"enable_multithread_load": "true","num_threads": 64}'
        --mem-fraction-static 0.8 --speculative-algorithm EAGLE --kv-cache-dtype fp8_e4m3
    """,  # noqa: E501
}
_TEMPLATE_FILE = Path(__file__).parents[1] / "data" / "last-message.jinja"


def as_written(name, model):
    """With real paths in place of MODEL and FILE.jinja."""
    paths = {"MODEL": str(model), "FILE.jinja": str(_TEMPLATE_FILE)}
    return [paths.get(word, word) for word in shlex.split(DEPLOYMENTS[name])]


def flags_of(name, model, folder, width):
    """The command line on loopback, at a smaller width, with a template written to `folder`."""
    template = folder / "template.jinja"
    template.write_bytes(_TEMPLATE_FILE.read_bytes())
    changes = {
        "8": width,
        "--host=0.0.0.0": "--host=127.0.0.1",
        "::": "127.0.0.1",
        str(_TEMPLATE_FILE): template,
    }
    return [changes.get(word, word) for word in as_written(name, model)]
